<!-- A two-link arm in a vertical plane. At zero angles it hangs straight down. -->
<mujoco model="arm">
  <option timestep="0.002" integrator="implicitfast"/>
  <default>
    <joint axis="0 -1 0" damping="0.15" armature="0.005"/>
    <geom type="capsule" size="0.02" contype="0" conaffinity="0"/>
  </default>
  <worldbody>
    <body name="upper_arm" pos="0 0 1">
      <joint name="shoulder"/>
      <geom name="upper_arm" fromto="0 0 0 0 0 -0.3" mass="1.0"/>
      <body name="forearm" pos="0 0 -0.3">
        <joint name="elbow"/>
        <geom name="forearm" fromto="0 0 0 0 0 -0.25" mass="0.5"/>
        <geom name="payload" type="sphere" pos="0 0 -0.25" size="0.03" mass="0.1"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="shoulder_motor" joint="shoulder"/>
    <motor name="elbow_motor" joint="elbow"/>
  </actuator>
  <sensor>
    <jointpos name="shoulder_encoder" joint="shoulder"/>
    <jointpos name="elbow_encoder" joint="elbow"/>
  </sensor>
</mujoco>

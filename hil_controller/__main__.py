from hil_controller.cli import main

main()

/* A PD controller for the arm, run by the bench in lockstep: a line in, a line out. */
#include <stdio.h>

enum { SENSORS = 4, STATES = 4, JOINTS = 2 };

int main(void)
{
    double now, timestamp[SENSORS], value[SENSORS], setpoint[STATES];

    while (scanf("%lf", &now) == 1) {
        for (int i = 0; i < SENSORS; i++)
            if (scanf("%lf %lf", &timestamp[i], &value[i]) != 2)
                return 1;
        for (int i = 0; i < STATES; i++)
            if (scanf("%lf", &setpoint[i]) != 1)
                return 1;
        for (int j = 0; j < JOINTS; j++)
            printf("%.17g ", 30.0 * (setpoint[j] - value[j]) - 4.0 * value[JOINTS + j]);
        putchar('\n');
        fflush(stdout); /* the bench waits for the line */
    }
    return 0;
}

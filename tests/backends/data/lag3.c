/* An FMI 3 co-simulation FMU: y' = (u[0] + 2 u[1]) / tau - y / tau, integrated exactly. It terminates at y > 100.
 * The variables are 1: tau, 2: u (Float64[2]), 3: y, 4: step_count (Int32). The test stubs the other functions. */
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    double values[5], time; /* unused, tau, u[0], u[1], y */
    int32_t step_count;
} Lag;

enum { OK = 0, ERROR = 3 };
static const int OFFSETS[] = {0, 1, 2, 4};

void *fmi3InstantiateCoSimulation(void) {
    Lag *lag = calloc(1, sizeof *lag);
    lag->values[1] = 1.0;
    return lag;
}

void fmi3FreeInstance(Lag *lag) { free(lag); }

int fmi3GetFloat64(Lag *lag, const uint32_t *references, size_t count, double *values, size_t value_count) {
    memcpy(values, lag->values + OFFSETS[*references], value_count * sizeof *values);
    return value_count == (*references == 2 ? 2 : 1) ? OK : ERROR;
}

int fmi3SetFloat64(Lag *lag, const uint32_t *references, size_t count, double *values, size_t value_count) {
    memcpy(lag->values + OFFSETS[*references], values, value_count * sizeof *values);
    return value_count == (*references == 2 ? 2 : 1) ? OK : ERROR;
}

int fmi3GetInt32(Lag *lag, const uint32_t *references, size_t count, int32_t *values, size_t value_count) {
    *values = lag->step_count;
    return OK;
}

int fmi3DoStep(Lag *lag, double time, double step, bool no_rollback, bool *has_event, bool *terminates) {
    double *v = lag->values, target = v[2] + 2 * v[3];
    if (fabs(time - lag->time) > 1e-9 || v[1] <= 0) return ERROR;
    v[4] = target + (v[4] - target) * exp(-step / v[1]);
    lag->time += step;
    lag->step_count++;
    *terminates = v[4] > 100;
    return OK;
}

#ifndef RIG_H
#define RIG_H

#include "hil_board.h"

extern const hil_rig rig;

#endif

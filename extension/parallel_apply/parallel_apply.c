#include "postgres.h"

#include "headway.h"

void
parallel_apply_init(void)
{
}

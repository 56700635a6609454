#include "postgres.h"

#include "headway.h"

void
double_write_init(void)
{
}

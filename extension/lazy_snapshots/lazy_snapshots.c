#include "postgres.h"

#include "headway.h"

void
lazy_snapshots_init(void)
{
}

#include "postgres.h"

#include "headway.h"

void
early_send_init(void)
{
}

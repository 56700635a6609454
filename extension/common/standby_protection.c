/*
 * standby_protection.c
 *		The meeting point of standby_protection.h.
 */
#include "postgres.h"

#include "standby_protection.h"

StandbyProtection (*headway_own_protection) (void) = NULL;
void		(*headway_standby_reported) (StandbyProtection protection) = NULL;

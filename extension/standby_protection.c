/*
 * standby_protection.c
 *		The meeting point of standby_protection.h.
 */
#include "postgres.h"

#include "standby_protection.h"

bool		(*headway_protects_pages) (void) = NULL;
void		(*headway_standby_reported) (StandbyProtection protection) = NULL;
StandbyProtection (*headway_standby_protection) (int index) = NULL;

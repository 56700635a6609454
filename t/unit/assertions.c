/*
 * assertions.c
 *		What Assert() calls in programs that have no server around them.
 */
#include "postgres.h"

void
ExceptionalCondition(const char *conditionName, const char *fileName, int lineNumber)
{
	fprintf(stderr, "%s:%d: failed Assert(\"%s\")\n", fileName, lineNumber, conditionName);
	abort();
}

/*
 * assertions.c
 *		What Assert() and elog() call in programs that have no server around them.
 */
#include "postgres.h"

void
ExceptionalCondition(const char *conditionName, const char *fileName, int lineNumber)
{
	fprintf(stderr, "%s:%d: failed Assert(\"%s\")\n", fileName, lineNumber, conditionName);
	abort();
}

/* simplehash reports errors that no test provokes. */
bool
errstart_cold(int elevel, const char *domain)
{
	abort();
}

int
errmsg_internal(const char *fmt,...)
{
	abort();
}

void
errfinish(const char *filename, int lineno, const char *funcname)
{
	abort();
}

/*
 * ledger.c
 *		Commits numbered rows, and prints the number of each that the server
 *		acknowledges.
 *
 * ledger CONNINFO RUN CLIENTS ACCOUNTS
 *
 * Each transaction adds an entry and credits its amount to an account, so
 * that a torn transaction shows in the sums.  A client ends when its
 * connection does, or at SIGTERM.  Any other error is a failure.
 */
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "libpq-fe.h"

#define MAX_CLIENTS 256

typedef struct Client
{
	pthread_t	thread;
	long		number;
} Client;

static const char *conninfo;
static const char *run;
static long accounts;
static atomic_bool stopping;
static atomic_bool failed;

static void
stop(int signal_number)
{
	stopping = signal_number != 0;
}

/*
 * A commit whose wait for the standby was cut short succeeds with a warning,
 * which is no acknowledgement.
 */
static void
note_warning(void *warned, const PGresult *notice)
{
	if (strcmp(PQresultErrorField(notice, PG_DIAG_SEVERITY_NONLOCALIZED), "WARNING") == 0)
		*(bool *) warned = true;
}

/* Returns whether the statement in flight committed; gives up on SIGTERM. */
static bool
await_commit(PGconn *connection)
{
	bool		committed = false;

	for (;;)
	{
		struct pollfd socket = {PQsocket(connection), POLLIN, 0};
		const char *state;
		PGresult   *result;

		if (PQisBusy(connection))
		{
			if (stopping || (poll(&socket, 1, 20) > 0 && !PQconsumeInput(connection)))
				return false;
			continue;
		}
		result = PQgetResult(connection);
		if (!result)
			return committed;
		committed = PQresultStatus(result) == PGRES_COMMAND_OK;
		state = PQresultErrorField(result, PG_DIAG_SQLSTATE);
		if (state && strcmp(PQresultErrorField(result, PG_DIAG_SEVERITY_NONLOCALIZED), "ERROR") == 0)
		{
			fprintf(stderr, "ledger: %s", PQresultErrorMessage(result));
			failed = true;
		}
		PQclear(result);
	}
}

static void *
commit_entries(void *argument)
{
	const Client *client = argument;
	PGconn	   *connection = PQconnectdb(conninfo);
	unsigned int seed = strtoul(run, NULL, 10) * MAX_CLIENTS + client->number;
	bool		warned = false;

	if (PQstatus(connection) != CONNECTION_OK)
		fprintf(stderr, "ledger: %s", PQerrorMessage(connection));
	PQsetNoticeReceiver(connection, note_warning, &warned);

	for (long entry = 1; !stopping; entry++)
	{
		char		numbers[3][24];
		const char *values[] = {run, numbers[0], numbers[1], numbers[2]};

		snprintf(numbers[0], sizeof(numbers[0]), "%ld", client->number);
		snprintf(numbers[1], sizeof(numbers[1]), "%ld", entry);
		snprintf(numbers[2], sizeof(numbers[2]), "%ld", rand_r(&seed) % accounts + 1);
		if (!PQsendQueryParams(connection,
							   "WITH credit AS (UPDATE ledger_accounts SET balance = balance + $3::int WHERE account = $4::int) "
							   "INSERT INTO ledger_entries VALUES ($1, $2, $3, $4)",
							   4, NULL, values, NULL, NULL, 0) ||
			!await_commit(connection) || warned)
			break;
		printf("%s %ld %ld\n", run, client->number, entry);
	}
	PQfinish(connection);
	return NULL;
}

int
main(int argc, char **argv)
{
	static Client clients[MAX_CLIENTS];
	long		count = argc == 5 ? strtol(argv[3], NULL, 10) : 0;

	accounts = argc == 5 ? strtol(argv[4], NULL, 10) : 0;
	if (count < 1 || count > MAX_CLIENTS || accounts < 1)
	{
		fprintf(stderr, "usage: ledger CONNINFO RUN CLIENTS ACCOUNTS\n");
		return 2;
	}
	conninfo = argv[1];
	run = argv[2];
	setvbuf(stdout, NULL, _IOLBF, 0);
	signal(SIGTERM, stop);

	for (long i = 0; i < count; i++)
	{
		clients[i].number = i + 1;
		if (pthread_create(&clients[i].thread, NULL, commit_entries, &clients[i]) != 0)
			return 1;
	}
	for (long i = 0; i < count; i++)
		pthread_join(clients[i].thread, NULL);
	return failed;
}

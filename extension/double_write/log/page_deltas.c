/*
 * page_deltas.c
 *		Turns a page into differences, and back.
 */
#include "postgres.h"

#include "page_deltas.h"
#include "storage/bufpage.h"

#define FIRST_POINTER (SizeOfPageHeaderData / sizeof(uint32))

/* The page's parts, as indexes into its words.  They come from the header, which stays as it is. */
typedef struct Parts
{
	int			pointers_end;	/* in words of 4 bytes */
	int			tuples;			/* these two in words of 8 */
	int			tuples_end;
} Parts;

static Parts
parts_of(const char *page)
{
	const PageHeaderData *header = (const PageHeaderData *) page;
	Parts		parts = {0};

	if (header->pd_lower >= SizeOfPageHeaderData && header->pd_lower <= header->pd_upper &&
		header->pd_upper <= header->pd_special && header->pd_special <= BLCKSZ && header->pd_upper % sizeof(uint64) == 0)
	{
		parts.pointers_end = header->pd_lower / sizeof(uint32);
		parts.tuples = header->pd_upper / sizeof(uint64);
		parts.tuples_end = header->pd_special / sizeof(uint64);
	}
	return parts;
}

/* The length of the tuples, if they are short and fill their space as if all had the last one's. */
static int
uniform_tuple_words(const char *page, Parts parts)
{
	int			count = parts.pointers_end - (int) FIRST_POINTER;
	int			words = count > 0 ? (((const PageHeaderData *) page)->pd_linp[count - 1].lp_len + 7) / 8 : 0;

	return words <= MAX_TUPLE_WORDS && words * count == parts.tuples_end - parts.tuples ? words : 0;
}

int
page_to_deltas(const char *page, PGAlignedBlock *deltas)
{
	Parts		parts = parts_of(page);
	int			words = uniform_tuple_words(page, parts);

	memcpy(deltas->data, page, BLCKSZ);
	for (int i = FIRST_POINTER + 1; i < parts.pointers_end; i++)
		((uint32 *) deltas->data)[i] -= ((const uint32 *) page)[i - 1];
	for (int i = parts.tuples + words; words > 0 && i < parts.tuples_end; i++)
		((uint64 *) deltas->data)[i] -= ((const uint64 *) page)[i - words];
	return words;
}

void
page_from_deltas(char *page, int tuple_words)
{
	Parts		parts = parts_of(page);

	for (int i = FIRST_POINTER + 1; i < parts.pointers_end; i++)
		((uint32 *) page)[i] += ((uint32 *) page)[i - 1];
	for (int i = parts.tuples + tuple_words; tuple_words > 0 && i < parts.tuples_end; i++)
		((uint64 *) page)[i] += ((uint64 *) page)[i - tuple_words];
}

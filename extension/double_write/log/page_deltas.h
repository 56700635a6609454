/*
 * page_deltas.h
 *		Makes a page's regular parts easy to compress.  Needs no server.
 *
 * Line pointers, and the tuples of an index on numbers, differ from their
 * neighbours by like amounts, but repeat nothing that lz4 could find.  So each is
 * stored as that difference.  Any content comes back exactly.
 */
#ifndef DOUBLE_WRITE_PAGE_DELTAS_H
#define DOUBLE_WRITE_PAGE_DELTAS_H

/* Longer tuples have text, which compresses better as it is. */
#define MAX_TUPLE_WORDS 4

/* Returns the tuples' length in words of 8 bytes, or 0 if they are left alone. */
extern int	page_to_deltas(const char *page, PGAlignedBlock *deltas);
extern void page_from_deltas(char *page, int tuple_words);

#endif							/* DOUBLE_WRITE_PAGE_DELTAS_H */

// SPDX-License-Identifier: GPL-2.0
/*
 * Times MPI_Alltoall, and checks what arrives. Rank 0 prints the milliseconds
 * of one exchange, and its resident KiB.
 *
 * Usage: all_to_all BYTES ROUNDS
 */

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

static uint64_t word(int round, int from, int to, size_t index)
{
	return (uint64_t)round << 56 | (uint64_t)from << 48 | (uint64_t)to << 40 | index;
}

static void require(int condition, const char *complaint)
{
	if (!condition) {
		fprintf(stderr, "all_to_all: %s\n", complaint);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
}

int main(int argc, char **argv)
{
	uint64_t *sent, *received;
	int rank, ranks, rounds;
	double seconds = 0;
	struct rusage usage;
	size_t words;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	require(argc == 3, "usage: all_to_all BYTES ROUNDS");
	words = strtoul(argv[1], NULL, 10) / sizeof(*sent);
	rounds = atoi(argv[2]);
	require(words > 0 && rounds > 0, "there is nothing to exchange");
	sent = calloc(ranks * words, sizeof(*sent));
	received = calloc(ranks * words, sizeof(*sent));
	require(sent && received, "out of memory");

	/* Round 0 connects and registers, and is not timed. */
	for (int round = 0; round <= rounds; round++) {
		double start;

		for (size_t i = 0; i < ranks * words; i++)
			sent[i] = word(round, rank, i / words, i % words);
		MPI_Barrier(MPI_COMM_WORLD);
		start = MPI_Wtime();
		MPI_Alltoall(sent, words, MPI_UINT64_T, received, words, MPI_UINT64_T,
			     MPI_COMM_WORLD);
		MPI_Barrier(MPI_COMM_WORLD);
		if (round > 0)
			seconds += MPI_Wtime() - start;
		for (size_t i = 0; i < ranks * words; i++)
			require(received[i] == word(round, i / words, rank, i % words),
				"wrong data arrived");
	}

	getrusage(RUSAGE_SELF, &usage);
	if (rank == 0)
		printf("all-to-all %.1f %ld\n", seconds * 1e3 / rounds, usage.ru_maxrss);
	return MPI_Finalize();
}

/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Lays out what -Cinstrument-coverage adds to rv.ko as a .profraw file of
 * version 10, so that the kernel needs no profiling runtime. The header is that
 * of LLVM's InstrProfData.inc, and llvm-profdata refuses a version it lacks.
 */

SECTIONS {
	.rv_profile 0 : ALIGN(8) {
		rv_profile_start = .;
		QUAD(0xff6c70726f667281)				/* Magic */
		QUAD(10)						/* Version */
		QUAD(0)							/* BinaryIdsSize */
		QUAD((rv_profile_counters - rv_profile_data) / 64)	/* NumData */
		QUAD(0)							/* Padding */
		QUAD((rv_profile_names - rv_profile_counters) / 8)	/* NumCounters */
		QUAD(0) QUAD(0) QUAD(0)					/* No bitmap */
		QUAD(rv_profile_padding - rv_profile_names)		/* NamesSize */
		QUAD(rv_profile_counters - rv_profile_data)		/* CountersDelta */
		QUAD(0) QUAD(0)						/* Other deltas */
		QUAD(0) QUAD(0)						/* No vtables */
		QUAD(2)							/* ValueKindLast */
		rv_profile_data = .;
		*(__llvm_prf_data)
		rv_profile_counters = .;
		*(__llvm_prf_cnts)
		rv_profile_names = .;
		*(__llvm_prf_names)
		rv_profile_padding = .;
		. = ALIGN(8);
		rv_profile_end = .;
	}

	/* llvm-cov reads these from rv_main.o. */
	/DISCARD/ : { *(__llvm_covfun __llvm_covmap) }
}

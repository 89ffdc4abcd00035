# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# What scripts/vm does if RV_COVERAGE is set. Runs in the build root.

COVERAGE_SOURCE=$CHECKOUT/tests/coverage

# Prints where runs are kept. They are merged by line number, so each source has its own place.
coverage_runs() {
	echo "$OUT/coverage/$(find "$CHECKOUT"/{rv_*,abstractions} -name '*.rs' -print0 | sort -z | xargs -0 cat | digest)"
}

# LLVM derives some counts by subtracting others, so no increment may be lost in a race.
COVERAGE_FLAGS='-Cinstrument-coverage -Zno-profiler-runtime'
COVERAGE_FLAGS+=' -Cllvm-args=-instrprof-atomic-counter-update-all'

# lld would mark the profile SHF_GNU_RETAIN, which the kernel reads as SHF_RO_AFTER_INIT.
build_instrumented_module() {
	build_module "KRUSTFLAGS=$COVERAGE_FLAGS" LD=ld.bfd \
		"LDFLAGS_MODULE=--force-group-allocation -T $COVERAGE_SOURCE/profile.lds"
}

build_profile_module() {
	"${KERNEL_MAKE[@]}" M="$COVERAGE_SOURCE/module" MO="$1" modules
}

# Gives the guests of RUN the module that keeps the counts, and a place for them.
prepare_coverage() {
	local built
	built=$KERNEL/profile-module-$(cat "$COVERAGE_SOURCE"/module/* | digest)
	cached "$built" "building the profile module" build_profile_module
	COVERAGE_RUNS=$(coverage_runs)
	mkdir "$RUN/coverage"
	cp "$built/rv_profile.ko" "$RUN/files"
	cp "${MODULE%/*}/rv_main.o" "$RUN"
}

# Turns the guests' counts into one more lcov file in COVERAGE_RUNS.
save_coverage() {
	llvm-profdata merge --output="$RUN/profile" "$RUN"/coverage/*.profraw
	llvm-cov export --format=lcov --instr-profile="$RUN/profile" "$RUN/rv_main.o" >"$RUN/lcov"
	mkdir -p "$COVERAGE_RUNS"
	mv "$RUN/lcov" "$(mktemp "$COVERAGE_RUNS/$FLAVOUR-XXXXXX.lcov")"
}

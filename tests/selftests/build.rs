// SPDX-License-Identifier: GPL-2.0

//! Links the C example into the selftests, which then need no other file to run it.

const EXAMPLE: &str = "../../tools/rv/examples/hello.c";
const INCLUDE: &str = "../../include/uapi";

fn main() {
    println!("cargo::rerun-if-changed={EXAMPLE}");
    println!("cargo::rerun-if-changed={INCLUDE}");
    cc::Build::new()
        .file(EXAMPLE)
        .include(INCLUDE)
        .define("main", "c_example_main")
        .warnings_into_errors(true)
        .compile("c_example");
}

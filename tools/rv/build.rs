// SPDX-License-Identifier: GPL-2.0

//! Generates the ABI's layouts and numbers from the header that the module uses.

use std::{env, error::Error, path::PathBuf};

const HEADER: &str = "../../include/uapi/rdma/rv_user_ioctls.h";

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    println!("cargo::rerun-if-changed={HEADER}");
    bindgen::builder()
        .header(std::fs::canonicalize(HEADER)?.to_string_lossy())
        .allowlist_type("rv_.*")
        .allowlist_var("RV_.*|IBV_ACCESS_KERNEL")
        // Command numbers come from function-like macros, which only clang can evaluate.
        .clang_macro_fallback()
        .clang_macro_fallback_build_dir(&out)
        .derive_default(true)
        .derive_partialeq(true)
        .generate_cstr(true)
        .layout_tests(false)
        .generate()?
        .write_to_file(out.join("sys.rs"))?;
    Ok(())
}

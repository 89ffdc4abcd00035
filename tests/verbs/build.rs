// SPDX-License-Identifier: GPL-2.0

//! Generates the bindings from the installed libibverbs header.

use std::{env, error::Error, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-lib=ibverbs");
    bindgen::builder()
        .header_contents("wrapper.h", "#include <infiniband/verbs.h>")
        .allowlist_function("ibv_(get|free)_device_(list|name)|ibv_(open|close)_device")
        .allowlist_function(
            "ibv_(de)?alloc_pd|ibv_(de)?reg_mr|ibv_(create|modify|destroy)_[cq][qp]",
        )
        .allowlist_type("ibv_(qp_attr_mask|send_flags)")
        .prepend_enum_name(false)
        .derive_default(true)
        .layout_tests(false)
        .generate_comments(false)
        .generate()?
        .write_to_file(PathBuf::from(env::var("OUT_DIR")?).join("sys.rs"))?;
    Ok(())
}

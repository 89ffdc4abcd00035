// SPDX-License-Identifier: GPL-2.0

//! Whether libfabric's PSM3 was built with rv support.
//!
//! No call or symbol says so, and without it PSM3 runs on in silence. Only such a build holds the
//! device's path, though. The files are read and never run.

use super::{Finding, Verdict};
use crate::text::printable;
use memchr::memmem::find;
use std::{
    env, fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::Command,
};

const SONAME: &str = "libfabric.so.1";
/// PSM3 as a provider of its own, which takes the place of one that is built in.
const PROVIDER: &str = "libpsm3-fi.so";
const IN_ANY_PSM3: &[u8] = b"PSM3_IDENTIFY";
const REBUILD: &str = "Install rv-dev, and build libfabric with `--enable-psm3 --with-psm3-rv`. If \
                       jobs use another libfabric, name it with --libfabric.";

pub fn examine(chosen: Option<&Path>) -> Finding {
    let Some(library) = chosen.map(PathBuf::from).or_else(ask_loader) else {
        let remedy = "If the MPI library brings its own, name it with --libfabric.";
        return Verdict::Warning.because(format!("the loader finds no {SONAME}"), remedy);
    };
    let provider = separate_provider(&library).filter(|_| library.exists());
    let file = provider.unwrap_or(library);
    let name = printable(file.as_os_str().as_bytes());
    let code = if file.is_file() {
        fs::read(&file).map_err(|error| error.to_string())
    } else {
        Err("there is no such regular file".into())
    };
    let detail = match code {
        Err(error) => {
            let remedy = "Name a readable libfabric.so.1 with --libfabric.";
            return Verdict::Problem.because(format!("cannot read {name}: {error}"), remedy);
        }
        Ok(code) if find(&code, IN_ANY_PSM3).is_none() => "has no PSM3 provider",
        Ok(code) if find(&code, rv::sys::RV_FILE_NAME.to_bytes()).is_none() => {
            "has PSM3 without rv support"
        }
        Ok(_) => return Finding::ok(format!("{name} has PSM3 with rv support")),
    };
    Verdict::Problem.because(format!("{name} {detail}"), REBUILD)
}

/// Has the dynamic loader list, as for `ldd`, what it would load if this program needed libfabric.
fn ask_loader() -> Option<PathBuf> {
    let listing = Command::new(env::current_exe().ok()?)
        .env("LD_TRACE_LOADED_OBJECTS", "1")
        .env("LD_PRELOAD", SONAME)
        .output()
        .ok()?;
    String::from_utf8_lossy(&listing.stdout)
        .lines()
        .find_map(|line| line.trim().strip_prefix(SONAME)?.strip_prefix(" => "))
        .and_then(|rest| rest.rsplit_once(" ("))
        .map(|(path, _address)| path.into())
}

fn separate_provider(library: &Path) -> Option<PathBuf> {
    let directories = env::var_os("FI_PROVIDER_PATH");
    let directories = directories.unwrap_or_else(|| library.with_file_name("libfabric").into());
    let mut files = env::split_paths(&directories).map(|directory| directory.join(PROVIDER));
    files.find(|file| file.exists())
}

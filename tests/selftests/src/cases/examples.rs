// SPDX-License-Identifier: GPL-2.0

//! The example programs, compiled from the files that users read.

use super::prelude::*;
use crate::harness::skip;
use std::{
    ffi::{CString, c_char, c_int},
    io::read_to_string,
    os::unix::net::UnixStream,
};

#[allow(dead_code, reason = "its main only parses the command line")]
#[path = "../../../../tools/rv/examples/hello.rs"]
mod hello;

pub const TESTS: &[Test] = tests![rust_hello, c_hello.roce_only()];

unsafe extern "C" {
    fn c_example_main(argc: c_int, argv: *const *const c_char) -> c_int;
}

fn rust_hello(env: &Env) {
    let [from, to] = &env.ports;
    assert_eq!(hello::greet(from, to).unwrap(), "hello over RDMA");
}

fn c_hello(env: &Env) {
    let [from, to] = &env.ports;
    if from.device != to.device || (from.number, to.number) != (1, 1) {
        skip("the example needs both addresses on port 1 of one device");
    }
    let [first, second] = [from, to].map(|port| port.gid_index.to_string());
    let arguments = ["hello", &from.device, &first, &second].map(|s| CString::new(s).unwrap());
    let mut argv: Vec<_> = arguments.iter().map(|argument| argument.as_ptr()).collect();
    argv.push(std::ptr::null());

    let (output, input) = UnixStream::pair().unwrap();
    let example = Process::spawn(move |_| {
        nix::unistd::dup2_stdout(input).unwrap();
        // SAFETY: `argv` is four C strings and a null pointer, as `main` expects.
        assert_eq!(unsafe { c_example_main(4, argv.as_ptr()) }, 0);
    });
    example.join();
    assert_eq!(read_to_string(output).unwrap(), "hello over RDMA\n");
}

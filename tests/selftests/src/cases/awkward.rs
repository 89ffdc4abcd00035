// SPDX-License-Identifier: GPL-2.0

//! The stand-ins that have few MRs and are slow to deregister, and hfi1's lack of a KERNEL mode.

use super::{dead_keys::expose, prelude::*};
use crate::fixture::{
    fabric::{Cache, Fabric, KernelMrs},
    stand_in::add_device,
    system::KernelLog,
    user_mrs::{UserMrs, new_pd},
};
use rv::Errno;

pub const TESTS: &[Test] = tests![
    kernel_mrs_run_out.group(Group::StandIn),
    user_mrs_run_out.group(Group::StandIn),
    hfi1_has_only_user_mode.group(Group::StandIn),
];

const DEVICE_MRS: u64 = 256;

/// Only MRs that are in use may stand in the way: not idle ones, nor spares of another size.
fn run_out_of_mrs(cache: &impl Cache) {
    let buffer = pages(3 * DEVICE_MRS);
    let register = |first, count| cache.register(address(&buffer) + first * PAGE, count * PAGE);
    let take_all = |first, count| {
        let mut held = Vec::new();
        let errno = (0..DEVICE_MRS).find_map(|index| {
            let result = register(first + index * count, count);
            result.map(|mr| held.push(mr)).err()
        });
        assert_eq!(errno, Some(Errno::ENOMEM));
        held.iter().for_each(|mr| cache.deregister(mr));
        held.len() as u64
    };
    let most = take_all(0, 1);
    assert!(most > DEVICE_MRS - 16, "{most}");
    assert!(take_all(DEVICE_MRS, 2) >= most);
}

fn kernel_mrs_run_out(env: &Env) {
    let device = add_device("awkward");
    let fabric = KernelMrs(Pair::connect(&device.ports, &env.new_job()));
    run_out_of_mrs(&fabric.attach());
}

fn user_mrs_run_out(env: &Env) {
    env.require(RV_CAP_USER_MR);
    let device = add_device("awkward");
    let fabric = UserMrs::in_pd(new_pd(&device.ports[0]), &device.ports[0]);
    run_out_of_mrs(&fabric.attach());
}

fn hfi1_has_only_user_mode(env: &Env) {
    env.require(RV_CAP_USER_MR);
    let (device, mut log) = (add_device("hfi1"), KernelLog::follow());
    let port = &device.ports[0];
    let params = raw::attach_params(port, &env.new_job()).unwrap();
    assert_errno!(open().attach(params), EOPNOTSUPP);
    let says_why = |line: &String| line.contains("no KERNEL mode");
    assert!(log.lines().iter().any(says_why), "{:#?}", log.lines());

    let fabric = UserMrs::in_pd(new_pd(port), port);
    expose(&fabric, &fabric.attach(), &pages(1));
}

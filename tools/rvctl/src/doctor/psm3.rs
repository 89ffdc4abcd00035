// SPDX-License-Identifier: GPL-2.0

//! What PSM3 will ask of rv, given its settings. The defaults are those of libfabric 2.1.

use rv::Config;
use std::{env, fs, time::Duration};

const SETTINGS_FILE: &str = "/etc/psm3.conf";
const SERVICE_ID: u64 = 0x1000_1255_0000_0001;
const INDEX_BITS: u8 = 9;
/// The writes that a rank lets its peers have in flight, and the default for its own.
const INBOUND_WINDOWS: u32 = 32;
const OUTBOUND_WINDOWS: u32 = 128;
const SPARE_RING_SLOTS: u32 = 32;
/// The default size of one write, and so of one registration.
pub const WINDOW: usize = 128 << 10;

/// How a rank uses rv.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It shares the job's QPs. PSM3 has no fallback if the device refuses that.
    Kernel,
    /// It only caches registrations.
    User,
    Unused,
}

pub struct Psm3 {
    /// `PSM3_RDMA`, without its flags.
    pub rdma: u32,
    pub mode: Mode,
    /// Without a job key.
    pub config: Config,
    /// How many registrations a rank may have in use at once.
    pub windows: u32,
    /// PSM3 does not start with a smaller cache.
    pub least_cache_mib: u64,
}

impl Psm3 {
    /// The environment overrides the file.
    pub fn read() -> Self {
        let file = fs::read_to_string(SETTINGS_FILE).unwrap_or_default();
        Self::new(|name| env::var(name).ok().or_else(|| setting_in(&file, name)))
    }

    fn new(setting: impl Fn(&str) -> Option<String>) -> Self {
        // PSM3 ignores what it cannot read.
        let get = |name, default| setting(name).and_then(|it| number(&it)).unwrap_or(default);
        let rdma = get("PSM3_RDMA", 1) & 3;
        let registers = rdma != 0 || get("PSM3_SDMA", 0) != 0;
        let mode = match rdma {
            1 => Mode::Kernel,
            _ if registers && get("PSM3_MR_CACHE_MODE", 1) == 1 => Mode::User,
            _ => Mode::Unused,
        };
        let outbound = get("PSM3_NUM_SEND_RDMA", OUTBOUND_WINDOWS);
        let windows = outbound.saturating_add(INBOUND_WINDOWS);
        let sizes = setting("PSM3_RNDV_NIC_WINDOW").or_else(|| setting("PSM3_MQ_RNDV_NIC_WINDOW"));
        let window = sizes.and_then(|sizes| largest_window(&sizes));
        let in_flight = u64::from(windows) * window.map_or(WINDOW as u64, u64::from);
        let config = Config {
            service_id: SERVICE_ID,
            index_bits: INDEX_BITS,
            // PSM3 narrows it likewise.
            lanes: get("PSM3_RV_QP_PER_CONN", 0) as u8,
            queue_depth: get("PSM3_RV_Q_DEPTH", 0),
            reconnect_timeout: Duration::from_secs(get("PSM3_RV_RECONNECT_TIMEOUT", 30).into()),
            heartbeat: Duration::from_millis(get("PSM3_RV_HEARTBEAT_INTERVAL", 1000).into()),
            ring_slots: windows.saturating_add(SPARE_RING_SLOTS),
            cache_mib: get("PSM3_RV_MR_CACHE_SIZE", 0),
            ..Config::new(&[])
        };
        Self {
            rdma,
            mode,
            config,
            windows,
            least_cache_mib: u64::from(rdma != 0) * in_flight.div_ceil(1 << 20),
        }
    }
}

/// The last assignment in PSM3's file.
fn setting_in(file: &str, name: &str) -> Option<String> {
    file.lines().rev().find_map(|line| {
        let assignment = line.split('#').next()?.trim();
        Some(assignment.strip_prefix(name)?.strip_prefix('=')?.into())
    })
}

fn number(text: &str) -> Option<u32> {
    match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

/// From "SIZE:LIMIT,SIZE:LIMIT,SIZE".
fn largest_window(list: &str) -> Option<u32> {
    let sizes = list.split(',').filter_map(|entry| entry.split(':').next());
    sizes.filter_map(number).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(file: &str) -> Psm3 {
        Psm3::new(|name| setting_in(file, name))
    }

    #[test]
    fn the_mode_is_read_as_psm3_reads_it() {
        let file =
            "PSM3_RDMA=1\n  PSM3_RDMA=2 # here\n#PSM3_RDMA=3\nPSM3_RDMA_SENDSESSIONS_MAX=4\n";
        assert_eq!((with(file).rdma, with("PSM3_RDMA = 0").rdma), (2, 1));
        let rdma = |value| with(&format!("PSM3_RDMA={value}")).rdma;
        let values = ["0", "3", "0x12", "1", "9", "", "none"];
        assert_eq!(values.map(rdma), [0, 3, 2, 1, 1, 1, 1]);
        for (file, mode) in [
            ("PSM3_MR_CACHE_MODE=0", Mode::Kernel),
            ("PSM3_RDMA=3", Mode::User),
            ("PSM3_RDMA=3\nPSM3_MR_CACHE_MODE=2", Mode::Unused),
            ("PSM3_RDMA=0", Mode::Unused),
            ("PSM3_RDMA=0\nPSM3_SDMA=1", Mode::User),
        ] {
            assert_eq!(with(file).mode, mode, "{file}");
        }
    }

    #[test]
    fn the_cache_must_hold_every_window_in_flight() {
        let files = [
            "",
            "PSM3_NUM_SEND_RDMA=1",
            "PSM3_RNDV_NIC_WINDOW=65536:524287,1048576",
            "PSM3_RDMA=0\nPSM3_SDMA=1",
        ];
        assert_eq!(files.map(|it| with(it).least_cache_mib), [20, 5, 160, 0]);
    }
}

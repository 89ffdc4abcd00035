// SPDX-License-Identifier: GPL-2.0

//! Path records.
//!
//! C header: `include/rdma/ib_sa.h`

use super::address::Gid;
use crate::abstractions::bindings;

/// The way from a local port to a remote one. Numbers are in host order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Path {
    pub(crate) local_gid: Gid,
    pub(crate) remote_gid: Gid,
    pub(crate) local_lid: u32,
    pub(crate) remote_lid: u32,
    pub(crate) flow_label: u32,
    pub(crate) pkey: u16,
    pub(crate) hop_limit: u8,
    pub(crate) traffic_class: u8,
    pub(crate) service_level: u8,
    pub(crate) mtu: u8,
    pub(crate) rate: u8,
    pub(crate) packet_life_time: u8,
}

impl Path {
    /// Whether every field fits its place in a REQ, and the MTU code is one that exists.
    pub(crate) fn is_valid(&self) -> bool {
        (bindings::IB_MTU_256..=bindings::IB_MTU_4096).contains(&self.mtu.into())
            && self.flow_label < 1 << 20
            && self.service_level < 1 << 4
            && self.rate < 1 << 6
            && self.packet_life_time < 1 << 5
    }

    pub(super) fn from_raw(mut raw: bindings::sa_path_rec) -> Self {
        // SAFETY: The record is valid. Both give 0 for a type that has no LIDs.
        let (local_lid, remote_lid) = unsafe {
            (
                bindings::sa_path_get_slid(&mut raw),
                bindings::sa_path_get_dlid(&mut raw),
            )
        };
        Self {
            local_gid: Gid::from_raw(raw.sgid),
            remote_gid: Gid::from_raw(raw.dgid),
            local_lid: u32::from_be(local_lid),
            remote_lid: u32::from_be(remote_lid),
            flow_label: u32::from_be(raw.flow_label),
            pkey: u16::from_be(raw.pkey),
            hop_limit: raw.hop_limit,
            traffic_class: raw.traffic_class,
            service_level: raw.sl,
            mtu: raw.mtu,
            rate: raw.rate,
            packet_life_time: raw.packet_life_time,
        }
    }

    /// The record for an InfiniBand link.
    pub(super) fn to_raw(self) -> bindings::sa_path_rec {
        let exactly = bindings::IB_SA_EQ as u8;
        let mut raw = bindings::sa_path_rec {
            sgid: self.local_gid.to_raw(),
            dgid: self.remote_gid.to_raw(),
            flow_label: self.flow_label.to_be(),
            pkey: self.pkey.to_be(),
            hop_limit: self.hop_limit,
            traffic_class: self.traffic_class,
            sl: self.service_level,
            mtu: self.mtu,
            rate: self.rate,
            packet_life_time: self.packet_life_time,
            mtu_selector: exactly,
            rate_selector: exactly,
            packet_life_time_selector: exactly,
            reversible: 1,
            numb_path: 1,
            rec_type: bindings::SA_PATH_REC_TYPE_IB,
            ..Default::default()
        };
        raw.__bindgen_anon_1.ib.slid = (self.local_lid as u16).to_be();
        raw.__bindgen_anon_1.ib.dlid = (self.remote_lid as u16).to_be();
        raw
    }
}

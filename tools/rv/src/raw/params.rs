// SPDX-License-Identifier: GPL-2.0

//! Ioctl arguments, filled in with the values that PSM3 uses.

use super::Result;
use crate::{Config, Errno, Peer, Port, sys::*};

/// Ethernet has no LIDs, but Intel's module takes a LID of 0 for a missing path.
const ETHERNET_LID: u16 = 1;
const DEFAULT_PKEY: u16 = 0xffff;
const SELECT_EXACTLY: u8 = 2;
/// 4.096 µs × 2^16, which makes the ACK timeout about half a second.
const PACKET_LIFE_TIME: u8 = 16;

/// The input of a KERNEL-mode ATTACH. Fails with `EINVAL` if a value does not fit its member.
pub fn attach_params(port: &Port, config: &Config) -> Result<rv_attach_params_in> {
    let narrow = |value: u128| u32::try_from(value).map_err(|_| Errno::EINVAL);
    let mut params = rv_attach_params_in {
        mr_cache_size: config.cache_mib,
        rdma_mode: RV_RDMA_MODE_KERNEL as u8,
        port_num: port.number,
        num_conn: config.lanes,
        loc_addr: short_address(&port.as_peer()),
        index_bits: config.index_bits,
        loc_gid_index: port.gid_index.into(),
        loc_gid: port.gid.octets(),
        service_id: config.service_id,
        cq_entries: config.ring_slots,
        q_depth: config.queue_depth,
        reconnect_timeout: narrow(config.reconnect_timeout.as_millis().div_ceil(1000))?,
        hb_interval: narrow(config.heartbeat.as_micros().div_ceil(1000))?,
        fr_page_list_len: config.pooled_mr_pages,
        ..Default::default()
    };
    if port.device.len() >= params.dev_name.len() || config.job_key.len() > params.job_key.len() {
        return Err(Errno::EINVAL);
    }
    for (slot, byte) in params.dev_name.iter_mut().zip(port.device.bytes()) {
        *slot = byte as _;
    }
    params.job_key[..config.job_key.len()].copy_from_slice(&config.job_key);
    params.job_key_len = config.job_key.len() as u8;
    Ok(params)
}

/// The input of CONN_CREATE.
pub fn create_params(port: &Port, peer: &Peer) -> rv_conn_create_params_in {
    rv_conn_create_params_in {
        ah: ib_uverbs_ah_attr {
            grh: ib_uverbs_global_route {
                dgid: peer.gid.octets(),
                sgid_index: port.gid_index,
                hop_limit: hop_limit(port),
                ..Default::default()
            },
            dlid: peer.lid.unwrap_or(ETHERNET_LID),
            src_path_bits: port.lid.unwrap_or(ETHERNET_LID) as u8,
            is_global: port.lid.is_none().into(),
            port_num: port.number,
            ..Default::default()
        },
        rem_addr: short_address(peer),
        ..Default::default()
    }
}

/// The path for CONN_CONNECT. Its rate of 0 means each port's own, so the two ends always agree.
pub fn path_record(port: &Port, peer: &Peer) -> ib_user_path_rec {
    ib_user_path_rec {
        dgid: peer.gid.octets(),
        sgid: port.gid.octets(),
        dlid: peer.lid.unwrap_or(ETHERNET_LID).to_be(),
        slid: port.lid.unwrap_or(ETHERNET_LID).to_be(),
        reversible: 1,
        mtu: port.mtu.min(peer.mtu) as u32,
        pkey: DEFAULT_PKEY.to_be(),
        hop_limit: hop_limit(port),
        numb_path: 1,
        mtu_selector: SELECT_EXACTLY,
        rate_selector: SELECT_EXACTLY,
        packet_life_time_selector: SELECT_EXACTLY,
        packet_life_time: PACKET_LIFE_TIME,
        ..Default::default()
    }
}

/// Immediate data with `rank` in its top `index_bits` bits and `tag` below, if both fit.
pub fn immediate(index_bits: u8, rank: u32, tag: u32) -> Option<u32> {
    let tag_bits = 32u8.checked_sub(index_bits)?;
    let (rank, tag) = (u64::from(rank), u64::from(tag));
    if tag >> tag_bits != 0 {
        return None;
    }
    ((rank << tag_bits) | tag).try_into().ok()
}

pub(super) fn evict_search(kind: u32, addr: u64, length: u64, access: u32) -> rv_evict_params_in {
    let mut params = rv_evict_params_in {
        type_: kind as u8,
        ..Default::default()
    };
    params.__bindgen_anon_1.search = rv_evict_search {
        addr,
        length,
        access,
        resv: 0,
    };
    params
}

pub(super) fn evict_amount(bytes: u64, count: u32) -> rv_evict_params_in {
    let mut params = rv_evict_params_in {
        type_: RV_EVICT_TYPE_AMOUNT as u8,
        ..Default::default()
    };
    params.__bindgen_anon_1.amount = rv_evict_amount {
        bytes,
        count,
        resv: [0; 3],
    };
    params
}

/// The LID, or the low 32 bits of the IP address.
fn short_address(peer: &Peer) -> u32 {
    peer.lid.map_or(peer.gid.to_bits() as u32, u32::from)
}

fn hop_limit(port: &Port) -> u8 {
    if port.lid.is_some() { 0 } else { u8::MAX }
}

#[cfg(test)]
mod tests {
    use super::immediate;

    #[test]
    fn immediate_data_holds_rank_and_tag() {
        assert_eq!(immediate(9, 3, 0x7f_ffff), Some(0x01ff_ffff));
        assert_eq!(immediate(0, 0, u32::MAX), Some(u32::MAX));
        assert_eq!(immediate(12, 4095, 1), Some(0xfff0_0001));
    }

    #[test]
    fn immediate_data_refuses_what_would_misroute() {
        assert_eq!(immediate(9, 0, 0x80_0000), None);
        assert_eq!(immediate(9, 512, 0), None);
        assert_eq!(immediate(0, 1, 0), None);
        assert_eq!(immediate(33, 0, 0), None);
    }
}

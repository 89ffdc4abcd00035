// SPDX-License-Identifier: GPL-2.0

//! The commands that make, examine and release connections.

use super::{refusal::bad_address, File};
use crate::{
    abstractions::{
        rdma::{address::Gid, path::Path},
        rv::uapi::{
            self, ib_user_path_rec, rv_conn_connect_params_in, rv_conn_connected_params_in,
            rv_conn_create_params_in, rv_conn_create_params_out, rv_conn_get_conn_count_params_in,
            rv_conn_get_conn_count_params_out, rv_conn_release_params,
        },
    },
    rv_attachment::Attachment,
    rv_conn::{GlobalRoute, Peer},
    rv_device::Member,
    rv_error::{ExtError, ExtResult},
    rv_mr_cache::Reclaimer,
};
use kernel::prelude::*;

fn parse_peer(input: &rv_conn_create_params_in, member: &Member) -> ExtResult<Peer> {
    let (ah, job) = (&input.ah, &member.job);
    // The GID may have moved since this file attached.
    let is_own_gid = |index| index == member.gid_index || job.endpoint.address.index() == Ok(index);
    let peer = Peer {
        rem_addr: input.rem_addr,
        global: (ah.is_global != 0).then_some(GlobalRoute {
            gid: Gid(ah.grh.dgid),
            flow_label: ah.grh.flow_label,
            hop_limit: ah.grh.hop_limit,
            traffic_class: ah.grh.traffic_class,
        }),
        lid: ah.dlid,
        service_level: ah.sl,
    };
    let error = if peer.lid == 0 && !job.endpoint.address.is_roce() {
        ExtError::invalid("dlid is 0 on InfiniBand")
    } else if peer.global.is_some() && !is_own_gid(ah.grh.sgid_index.into()) {
        let error = ExtError::invalid("sgid_index differs from the loc_gid_index of ATTACH");
        error.expected(ah.grh.sgid_index, member.gid_index)
    } else if ah.port_num != job.id.port {
        let error = ExtError::invalid("port_num differs from that of ATTACH");
        error.expected(ah.port_num, job.id.port)
    } else if peer.local_role(&job.endpoint).is_none() {
        ExtError::invalid("the peer has the job's own address")
    } else {
        return Ok(peer);
    };
    Err(error)
}

fn parse_path(path: &ib_user_path_rec) -> Path {
    Path {
        local_gid: Gid(path.sgid),
        remote_gid: Gid(path.dgid),
        local_lid: u16::from_be(path.slid).into(),
        remote_lid: u16::from_be(path.dlid).into(),
        flow_label: u32::from_be(path.flow_label),
        pkey: u16::from_be(path.pkey),
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        service_level: path.sl,
        mtu: path.mtu.try_into().unwrap_or(u8::MAX),
        rate: path.rate,
        packet_life_time: path.packet_life_time,
    }
}

impl File {
    /// The state check and the mode check.
    pub(super) fn in_job(&self) -> Result<&Attachment> {
        let attachment = self.attached()?;
        attachment.rank.map(|_| attachment).ok_or(EINVAL)
    }

    pub(super) fn conn_create(&self, argument: UserPtr) -> ExtResult {
        let input: rv_conn_create_params_in = uapi::read(argument).map_err(bad_address)?;
        let attachment = self.attached().map_err(|errno| self.state_error(errno))?;
        let handles = &attachment.handles;
        let (own, sharers) = (
            Some(&attachment.cache.host),
            &self.node.sharers_of(attachment),
        );
        let reclaimer = Reclaimer { own, sharers };
        let (handle, conn_handle) = attachment.with_member(|member| {
            handles.create(&member.job, parse_peer(&input, member)?, reclaimer)
        })?;
        let output = rv_conn_create_params_out {
            handle,
            conn_handle,
        };
        let written = uapi::write(argument, &output).map_err(bad_address);
        written.inspect_err(|_| drop(handles.remove(handle)))
    }

    pub(super) fn conn_connect(&self, argument: UserPtr) -> ExtResult {
        let input: rv_conn_connect_params_in = uapi::read(argument).map_err(bad_address)?;
        let path = parse_path(&input.path);
        let attachment = self.attached().map_err(|errno| self.state_error(errno))?;
        attachment.with_member(|member| {
            if path.local_gid != member.job.endpoint.address.gid() {
                return Err(ExtError::invalid("the path's sgid is not the job's GID"));
            }
            let handles = &attachment.handles;
            let unknown = |_| ExtError::invalid("the file has no such handle").value(input.handle);
            let connection = handles.get(input.handle).map_err(unknown)?;
            let result = match connection.peer.check_path(&path) {
                Ok(()) if !path.is_valid() => {
                    let message =
                        "the path's mtu, flow_label, sl, rate or packet_life_time is out of range";
                    return Err(ExtError::invalid(message));
                }
                checked => checked.and_then(|()| connection.connect(path)),
            };
            // The reference takes the handle away for these two, so a client will not use it again.
            result.inspect_err(|_| drop(handles.remove(input.handle)))
        })
    }

    pub(super) fn conn_connected(&self, argument: UserPtr) -> Result<bool> {
        let input: rv_conn_connected_params_in = uapi::read(argument)?;
        let handles = &self.attached().map_err(|_| EINVAL)?.handles;
        handles.get(input.handle)?.is_connected()
    }

    pub(super) fn conn_count(&self, argument: UserPtr) -> Result {
        let input: rv_conn_get_conn_count_params_in = uapi::read(argument)?;
        let attachment = self.in_job()?;
        let connection = attachment.handles.get(input.handle)?;
        let channel = connection.channels.get(usize::from(input.index));
        let count = channel
            .ok_or(EINVAL)?
            .conn_count(attachment.rank.map(|rank| rank.index))?;
        uapi::write(argument, &rv_conn_get_conn_count_params_out { count })
    }

    pub(super) fn conn_release(&self, argument: UserPtr) -> Result {
        let input: rv_conn_release_params = uapi::read(argument)?;
        let handles = &self.in_job()?.handles;
        if input.flags != 0 || input.reserved != 0 {
            return Err(EINVAL);
        }
        handles.remove(input.handle)?.release();
        Ok(())
    }
}

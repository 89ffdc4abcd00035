// SPDX-License-Identifier: GPL-2.0

//! Spreading completion queues over a device's completion vectors.

use crate::abstractions::rdma::device::Device;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

struct Load {
    numa_node: i32,
    queues: Atomic<u32>,
}

/// How many of rv's queues each vector of a device has.
pub(crate) struct Vectors(KVec<Load>);

impl Vectors {
    /// Starts with none on any.
    pub(crate) fn new(device: &Device) -> Result<Arc<Self>> {
        let mut loads = KVec::new();
        for vector in 0..device.limits().vectors {
            let load = Load {
                numa_node: device.vector_node(vector),
                queues: Atomic::new(0),
            };
            loads.push(load, GFP_KERNEL)?;
        }
        Ok(Arc::new(Self(loads), GFP_KERNEL)?)
    }

    /// Takes the least used vector of `numa_node` or, if that has none, of any node.
    pub(super) fn least_used(this: &Arc<Self>, numa_node: i32) -> Vector {
        let cost = |load: &Load| (load.numa_node != numa_node, load.queues.load(Relaxed));
        let best = this.0.iter().zip(0..).min_by_key(|(load, _)| cost(load));
        best.inspect(|(load, _)| load.queues.add(1, Relaxed));
        Vector {
            vectors: this.clone(),
            number: best.map_or(0, |(_, number)| number),
        }
    }
}

/// One queue's use of a vector.
pub(super) struct Vector {
    vectors: Arc<Vectors>,
    pub(super) number: u32,
}

impl Drop for Vector {
    fn drop(&mut self) {
        if let Some(load) = self.vectors.0.get(self.number as usize) {
            load.queues.fetch_sub(1, Relaxed);
        }
    }
}

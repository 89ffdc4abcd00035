// SPDX-License-Identifier: GPL-2.0

//! Who has `/dev/rv` open, attached or not, and what each was last refused.

use crate::{
    abstractions::process::{self, Identity, NetNamespace},
    rv_clock::now,
    rv_error::ExtError,
    rv_table::collect,
};
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, new_spinlock, Arc, Mutex, SpinLock},
    time::Delta,
};

/// The latest of some refused calls.
#[derive(Clone, Copy)]
pub(crate) struct RefusedCall {
    pub(crate) count: u64,
    pub(crate) time: Delta,
    pub(crate) command: u32,
    pub(crate) thread: u32,
    pub(crate) error: ExtError,
}

impl RefusedCall {
    /// One of the calling thread.
    pub(crate) fn new(command: u32, error: ExtError) -> Self {
        Self {
            count: 1,
            time: now(),
            command,
            thread: process::thread_id(),
            error,
        }
    }

    /// Takes the place of `latest`, which it returns.
    pub(crate) fn follow(self, latest: &mut Option<Self>) -> Option<Self> {
        let count = latest.map_or(0, |before| before.count) + 1;
        latest.replace(Self { count, ..self })
    }
}

/// What a file has done that others may see.
#[derive(Clone, Copy, Default)]
pub(crate) struct Activity {
    /// The serial number of its attachment.
    pub(crate) attached_as: Option<u64>,
    pub(crate) is_watching: bool,
    pub(crate) refused: Option<RefusedCall>,
}

#[pin_data]
pub(crate) struct OpenFile {
    pub(crate) opener: Identity,
    pub(crate) namespace: NetNamespace,
    #[pin]
    pub(crate) activity: SpinLock<Activity>,
}

#[derive(Default)]
struct Files {
    by_age: RBTree<u64, Arc<OpenFile>>,
    opened: u64,
}

/// All open files. Everything here sleeps.
#[derive(Clone)]
pub(crate) struct OpenFiles(Arc<Mutex<Files>>);

impl OpenFiles {
    pub(crate) fn new() -> Result<Self> {
        Arc::pin_init(new_mutex!(Files::default()), GFP_KERNEL).map(Self)
    }

    /// Lists a file of the calling process.
    pub(crate) fn add(&self) -> Result<OpenFileEntry> {
        let file = pin_init!(OpenFile {
            opener: Identity::current(),
            namespace: NetNamespace::current(),
            activity <- new_spinlock!(Activity::default()),
        });
        let file = Arc::pin_init(file, GFP_KERNEL_ACCOUNT)?;
        let files = &mut *self.0.lock();
        files.opened += 1;
        let (key, by_age) = (files.opened, &mut files.by_age);
        by_age.try_create_and_insert(key, file.clone(), GFP_KERNEL_ACCOUNT)?;
        let list = self.clone();
        Ok(OpenFileEntry { file, key, list })
    }

    /// Those that are `wanted`, oldest first.
    pub(crate) fn all(&self, wanted: impl Fn(&OpenFile) -> bool) -> Result<KVVec<Arc<OpenFile>>> {
        let files = self.0.lock();
        collect(files.by_age.values().filter(|file| wanted(file)).cloned())
    }
}

/// A file's entry in [`OpenFiles`]. Dropping sleeps, and removes it.
pub(crate) struct OpenFileEntry {
    pub(crate) file: Arc<OpenFile>,
    key: u64,
    list: OpenFiles,
}

impl Drop for OpenFileEntry {
    fn drop(&mut self) {
        self.list.0.lock().by_age.remove(&self.key);
    }
}

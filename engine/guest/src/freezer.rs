//! Freezes the disk, the mounts and all programs for a checkpoint, and thaws them afterwards.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use belay_wire::inside::Login;
use belay_wire::{Marker, ToHost};

use crate::link::Link;
use crate::mounts::Mounts;
use crate::{kernel, logins, processes, report};

enum Step {
    /// Holds the paths of the logins to report.
    Freeze(Marker, Vec<String>),
    /// Holds the newest logins if the thaw follows a restore.
    Thaw(Option<Vec<Login>>),
}

/// Runs freezes and thaws in order on one thread. So a freeze that finishes after the host has stopped waiting is still
/// followed by its thaw.
pub(crate) struct Freezer(Sender<Step>);

impl Freezer {
    pub(crate) fn start(
        root: File,
        cgroup_freeze: File,
        proc: File,
        link: Link,
        mounts: Arc<Mounts>,
    ) -> Self {
        let (sender, steps) = channel();
        std::thread::spawn(move || {
            let mut holds_filesystem = false;
            for step in steps {
                match step {
                    Step::Freeze(marker, wanted) => {
                        let processes = processes::list(&proc);
                        mounts.flush();
                        // Freeze the filesystem first: a frozen program could hold a lock that the flush needs.
                        let frozen = kernel::freeze_filesystem(&root);
                        holds_filesystem |= frozen.is_ok();
                        // EBUSY means that a program has already frozen the filesystem. That program must thaw it.
                        let flushed =
                            frozen.err().is_none_or(|error| error.raw_os_error() == Some(libc::EBUSY));
                        report("freeze programs", cgroup_freeze.write_all_at(b"1", 0));
                        mounts.hold();
                        let logins = logins::read(wanted);
                        link.send(&ToHost::Frozen { marker, flushed, processes, logins });
                    }
                    Step::Thaw(restored) => {
                        if std::mem::take(&mut holds_filesystem) {
                            report("thaw the filesystem", kernel::thaw_filesystem(&root));
                        }
                        link.release();
                        mounts.release();
                        if let Some(newest) = restored {
                            newest.iter().for_each(|login| report("keep a login", logins::write(login)));
                            report("bring the mounts up to date", mounts.settle());
                        }
                        report("thaw programs", cgroup_freeze.write_all_at(b"0", 0));
                    }
                }
            }
        });
        Self(sender)
    }

    pub(crate) fn freeze(&self, marker: Marker, logins: Vec<String>) {
        self.push(Step::Freeze(marker, logins));
    }

    pub(crate) fn thaw(&self, restored: Option<Vec<Login>>) {
        self.push(Step::Thaw(restored));
    }

    fn push(&self, step: Step) {
        report("reach the freezer", self.0.send(step).map_err(|_| std::io::ErrorKind::BrokenPipe.into()));
    }
}

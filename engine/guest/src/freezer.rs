//! Stills the disk, the mounts and all programs for a checkpoint.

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
    /// With the logins to report.
    Freeze(Marker, Vec<String>),
    /// After a restore, with the newest logins.
    Thaw(Option<Vec<Login>>),
}

/// One thread takes the steps in order, so a freeze that finishes after the host gave up is thawed too.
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
                        // Programs run on until the flush ends: a frozen one could hold a lock that it needs.
                        let frozen = kernel::freeze_filesystem(&root);
                        holds_filesystem |= frozen.is_ok();
                        // Busy means that a program froze it first, and that program is the one to thaw it.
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

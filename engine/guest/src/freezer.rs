//! Stills the disk and all programs for a checkpoint.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{Sender, channel};

use belay_wire::{Marker, ToHost};

use crate::link::Link;
use crate::{kernel, processes, report};

enum Step {
    Freeze(Marker),
    Thaw,
}

/// One thread takes the steps in order, so a freeze that finishes after the host gave up is thawed too.
pub(crate) struct Freezer(Sender<Step>);

impl Freezer {
    pub(crate) fn start(root: File, cgroup_freeze: File, proc: File, link: Link) -> Self {
        let (sender, steps) = channel();
        std::thread::spawn(move || {
            let mut holds_filesystem = false;
            for step in steps {
                match step {
                    Step::Freeze(marker) => {
                        let processes = processes::list(&proc);
                        // Programs run on until the flush ends: a frozen one could hold a lock that it needs.
                        let frozen = kernel::freeze_filesystem(&root);
                        holds_filesystem |= frozen.is_ok();
                        // Busy means that a program froze it first, and that program is the one to thaw it.
                        let flushed =
                            frozen.err().is_none_or(|error| error.raw_os_error() == Some(libc::EBUSY));
                        report("freeze programs", cgroup_freeze.write_all_at(b"1", 0));
                        link.send(&ToHost::Frozen { marker, flushed, processes });
                    }
                    Step::Thaw => {
                        if std::mem::take(&mut holds_filesystem) {
                            report("thaw the filesystem", kernel::thaw_filesystem(&root));
                        }
                        report("thaw programs", cgroup_freeze.write_all_at(b"0", 0));
                        link.release();
                    }
                }
            }
        });
        Self(sender)
    }

    pub(crate) fn freeze(&self, marker: Marker) {
        self.push(Step::Freeze(marker));
    }

    pub(crate) fn thaw(&self) {
        self.push(Step::Thaw);
    }

    fn push(&self, step: Step) {
        report("reach the freezer", self.0.send(step).map_err(|_| std::io::ErrorKind::BrokenPipe.into()));
    }
}

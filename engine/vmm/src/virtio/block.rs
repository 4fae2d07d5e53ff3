//! The virtio disk. It has no cache to flush, because only checkpoints make data durable.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use super::{Device, Queues};
use crate::{Context, Result};

pub const BLOCK: usize = 4096;
const SECTOR: u64 = 512;
const MAX_SEGMENT: u32 = 64 << 10;
const MAX_SEGMENTS: u32 = 64;

const READ: u32 = 0;
const WRITE: u32 = 1;
const DONE: u8 = 0;
const FAILED: u8 = 1;
const UNSUPPORTED: u8 = 2;

/// The storage behind the guest's disk. Every read and write is of whole blocks within the disk's size.
pub trait Disk: Send + Sync {
    fn bytes(&self) -> u64;
    fn read(&self, first: u64, buffer: &mut [u8]) -> io::Result<()>;
    fn write(&self, first: u64, data: &[u8]) -> io::Result<()>;
}

struct Job {
    is_write: bool,
    first: u64,
    data: Vec<u8>,
}

/// The virtio block device. A [`Disk`] may need to open files, so it runs on a separate thread without the seccomp
/// filter, and is given only validated jobs.
pub(crate) struct Block {
    bytes: u64,
    jobs: Sender<Job>,
    results: Receiver<io::Result<Vec<u8>>>,
}

impl Block {
    pub(crate) fn new(disk: Arc<dyn Disk>) -> Result<Self> {
        let ((jobs, pending), (done, results), bytes) = (channel(), channel(), disk.bytes());
        let work = move |Job { is_write, first, mut data }| {
            let outcome = if is_write { disk.write(first, &data) } else { disk.read(first, &mut data) };
            done.send(outcome.map(|()| data))
        };
        let thread = std::thread::Builder::new().name("disk store".to_owned());
        thread.spawn(move || pending.into_iter().try_for_each(work)).doing("start a thread")?;
        Ok(Self { bytes, jobs, results })
    }

    /// Handles one request and returns its status. `room` is how many bytes the guest wants to read.
    fn answer(
        &self,
        mut request: impl Read,
        mut reply: impl Write,
        sent: usize,
        room: usize,
    ) -> io::Result<u8> {
        let mut header = [0; 16];
        request.read_exact(&mut header)?;
        let header = u128::from_le_bytes(header);
        let (is_write, length) = match header as u32 {
            READ => (false, room),
            WRITE => (true, sent - size_of_val(&header)),
            _ => return Ok(UNSUPPORTED),
        };
        let start = ((header >> 64) as u64).saturating_mul(SECTOR);
        let is_whole = start.is_multiple_of(BLOCK as u64) && length.is_multiple_of(BLOCK);
        if !is_whole
            || length > (MAX_SEGMENT * MAX_SEGMENTS) as usize
            || start.saturating_add(length as u64) > self.bytes
        {
            return Ok(FAILED);
        }
        let mut data = vec![0; length];
        if is_write {
            request.read_exact(&mut data)?;
        }
        self.jobs
            .send(Job { is_write, first: start / BLOCK as u64, data })
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        let data = self.results.recv().map_err(io::Error::other)??;
        if is_write { Ok(DONE) } else { reply.write_all(&data).map(|()| DONE) }
    }
}

impl Device for Block {
    const KIND: u32 = 2;
    const QUEUES: usize = 1;
    /// The device reports its largest segment size, its largest number of segments, and its block size.
    const FEATURES: u64 = 1 << 1 | 1 << 2 | 1 << 6;

    fn configuration(&self) -> Vec<u8> {
        let limits = [MAX_SEGMENT, MAX_SEGMENTS, 0, BLOCK as u32].map(u32::to_le_bytes);
        [&(self.bytes / SECTOR).to_le_bytes(), limits.as_flattened()].concat()
    }

    fn serve(&mut self, queues: &mut Queues) -> Option<Arc<UnixStream>> {
        queues.drain(0, |chain, memory| {
            let answer = || {
                let (request, mut reply) = (chain.clone().reader(memory).ok()?, chain.writer(memory).ok()?);
                let (sent, room) = (request.available_bytes(), reply.available_bytes().checked_sub(1)?);
                let mut status = reply.split_at(room).ok()?;
                status.write_all(&[self.answer(request, &mut reply, sent, room).unwrap_or(FAILED)]).ok()?;
                Some(reply.bytes_written() + 1)
            };
            Some(answer().unwrap_or(0))
        });
        None
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;

    impl Disk for Mutex<Vec<u8>> {
        fn bytes(&self) -> u64 {
            self.lock().len() as u64
        }

        fn read(&self, first: u64, buffer: &mut [u8]) -> io::Result<()> {
            (&self.lock()[first as usize * BLOCK..]).read_exact(buffer)
        }

        fn write(&self, first: u64, data: &[u8]) -> io::Result<()> {
            (&mut self.lock()[first as usize * BLOCK..]).write_all(data)
        }
    }

    #[test]
    fn only_whole_blocks_within_the_disk_are_read_and_written() {
        let block = Block::new(Arc::new(Mutex::new(vec![0; 2 * BLOCK]))).unwrap();
        let ask = |kind: u32, sector: u64, data: &[u8], room: usize| {
            let (request, mut reply) =
                ([&(u128::from(sector) << 64 | u128::from(kind)).to_le_bytes(), data].concat(), Vec::new());
            (block.answer(&request[..], &mut reply, request.len(), room).unwrap(), reply)
        };
        assert_eq!(ask(WRITE, 8, &[7; BLOCK], 0).0, DONE);
        for (kind, sector, length) in
            [(WRITE, 1, BLOCK), (WRITE, 0, 512), (WRITE, 16, BLOCK), (WRITE, u64::MAX, BLOCK)]
        {
            assert_eq!(ask(kind, sector, &vec![9; length], 0).0, FAILED);
        }
        assert_eq!([ask(READ, 0, &[], 1 << 40).0, ask(99, 0, &[], 0).0], [FAILED, UNSUPPORTED]);
        assert_eq!(ask(READ, 0, &[], 2 * BLOCK), (DONE, [[0; BLOCK], [7; BLOCK]].concat()));
        assert!(block.answer(&[0; 3][..], io::sink(), 3, 0).is_err());
    }
}

//! A disk that simulates power failures, served over the Network Block Device protocol.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Mutex};

const BLOCK: usize = 4096;
const OPTION_GO: u32 = 7;
const HAS_FLAGS_AND_FLUSH: u16 = 1 | 4;

pub struct VolatileDisk(Arc<Mutex<State>>);

struct State {
    platter: Vec<u8>,
    /// Blocks that were written and not flushed, by their offsets.
    cache: BTreeMap<usize, Vec<u8>>,
    /// How many more writes and flushes succeed before the power is cut.
    fuse: Option<usize>,
}

impl VolatileDisk {
    pub fn serve(socket: &Path, platter: Vec<u8>) -> Self {
        let state = Arc::new(Mutex::new(State { platter, cache: BTreeMap::new(), fuse: None }));
        let (listener, shared) = (UnixListener::bind(socket).unwrap(), Arc::downgrade(&state));
        std::thread::spawn(move || {
            for (client, state) in
                listener.incoming().flatten().map_while(|client| Some((client, shared.upgrade()?)))
            {
                std::thread::spawn(move || {
                    negotiate(&client, &state).and_then(|()| transmit(&client, &state))
                });
            }
        });
        Self(state)
    }

    /// Cuts the power after this many more writes and flushes. From then on, the disk answers no requests.
    pub fn cut_after(&self, requests: usize) {
        self.0.lock().unwrap().fuse = Some(requests);
    }

    /// Restores the power, and returns the disk's contents. Each unflushed block is kept if `survives` returns true.
    pub fn restart(&self, mut survives: impl FnMut() -> bool) -> Vec<u8> {
        let mut state = self.0.lock().unwrap();
        assert_eq!(state.fuse.take(), Some(0), "the power was not cut");
        state.cache.retain(|_, _| survives());
        state.flush();
        state.platter.clone()
    }
}

impl State {
    fn flush(&mut self) {
        for (offset, block) in std::mem::take(&mut self.cache) {
            self.platter[offset..][..BLOCK].copy_from_slice(&block);
        }
    }
}

fn take<const N: usize>(mut client: &UnixStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    client.read_exact(&mut bytes).map(|()| bytes)
}

fn negotiate(mut client: &UnixStream, state: &Mutex<State>) -> io::Result<()> {
    client.write_all(b"NBDMAGICIHAVEOPT\x00\x03")?;
    take::<4>(client)?;
    loop {
        let (_magic, option, length) = (take::<8>(client)?, take(client)?, u32::from_be_bytes(take(client)?));
        io::copy(&mut client.take(length.into()), &mut io::sink())?;
        let mut reply = |kind: u32, body: &[u8]| {
            let length = (body.len() as u32).to_be_bytes();
            client.write_all(
                &[&0x0003_e889_0455_65a9_u64.to_be_bytes(), &option[..], &kind.to_be_bytes(), &length, body]
                    .concat(),
            )
        };
        if u32::from_be_bytes(option) == OPTION_GO {
            let size = state.lock().unwrap().platter.len() as u64;
            reply(3, &[&[0, 0][..], &size.to_be_bytes(), &HAS_FLAGS_AND_FLUSH.to_be_bytes()].concat())?;
            reply(
                3,
                &[&[0, 3], [BLOCK as u32, BLOCK as u32, 1 << 20].map(u32::to_be_bytes).as_flattened()]
                    .concat(),
            )?;
            return reply(1, &[]);
        }
        reply(0x8000_0001, &[])?;
    }
}

fn transmit(mut client: &UnixStream, state: &Mutex<State>) -> io::Result<()> {
    loop {
        let ([.., command], cookie) = (take::<8>(client)?, take::<8>(client)?);
        let (start, length) =
            (usize::from_be_bytes(take(client)?), u32::from_be_bytes(take(client)?) as usize);
        let mut data = vec![0; length];
        if command == 1 {
            client.read_exact(&mut data)?;
        }
        let (mut state, blocks) =
            (state.lock().unwrap(), (start..).step_by(BLOCK).zip(data.chunks_mut(BLOCK)));
        match (command, state.fuse) {
            (_, Some(0)) => return Ok(()),
            (0, _) => blocks.for_each(|(offset, block)| {
                block.copy_from_slice(
                    state.cache.get(&offset).map_or(&state.platter[offset..][..BLOCK], Vec::as_slice),
                );
            }),
            (1, _) => state.cache.extend(blocks.map(|(offset, block)| (offset, block.to_vec()))),
            (3, _) => state.flush(),
            _ => return Ok(()),
        }
        state.fuse = state.fuse.map(|left| left - usize::from(command != 0));
        let read = if command == 0 { &data[..] } else { &[] };
        client.write_all(&[&0x6744_6698_u32.to_be_bytes()[..], &[0; 4], &cookie, read].concat())?;
    }
}

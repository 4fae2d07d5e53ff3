//! Fuzzes the ext4 reader by editing the blocks of a small filesystem that has a journal to replay.

use std::sync::{Arc, LazyLock};

use belay_base::error::Result;
use belay_base::fuzzing::edit;
use belay_base::path::TreePath;
use belay_base::progress::Silent;
use belay_store::testing::with_fuzzing_store;
use belay_store::{BLOCK, Blocks, Store, Writer};
use belay_tree::changes::walk_changes;
use belay_tree::files::{FileKind, Files};

use super::{Ext4, Touched};

static IMAGE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    zstd::decode_all(&include_bytes!("../../../../tests/fixtures/fuzz/ext4.zst")[..]).unwrap()
});
/// The numbers and the contents of the blocks that are not all zeros.
static USED: LazyLock<(Vec<u64>, Vec<Vec<u8>>)> = LazyLock::new(|| {
    (0..).zip(IMAGE.chunks(BLOCK).map(<[u8]>::to_vec)).filter(|(_, block)| *block != [0; BLOCK]).unzip()
});

pub fn run(input: &[u8]) -> bool {
    let mut blocks = USED.1.clone();
    edit(&mut blocks, input);
    blocks.iter_mut().for_each(|block| block.resize(BLOCK, 0));
    with_fuzzing_store(|store, directory| -> Result<()> {
        let (old, new) = (open(store, &USED.1).unwrap(), open(store, &blocks)?);
        let touched = Touched::between(&old, &new, &directory.join("index"));
        let [old, new] =
            [old, new].map(|tree| Files { tree: Arc::new(tree), root: TreePath::machine_root() });
        let compared = walk_changes(&old, &new, &|a, b| touched.is_same(a, b), &Silent);
        new.walk(&new.root, &mut |path, node| {
            if node.kind != FileKind::Dir {
                new.read(node, 1 << 17)?;
                new.find(path, true)?;
            }
            Ok(true)
        })?;
        compared.map(drop)
    })
    .is_ok()
}

fn open(store: &Arc<Store>, blocks: &[Vec<u8>]) -> Result<Ext4> {
    let writer = Writer::new(store, &Silent)?;
    let hashes = blocks.iter().map(|block| writer.put_block(block).unwrap());
    let changes = Vec::from_iter(USED.0.iter().copied().zip(hashes));
    let disk = Blocks::zeros((IMAGE.len() / BLOCK) as u64).with(store, &writer, &changes)?;
    writer.commit(|_, _| Ok(()))?;
    Ext4::open(store, disk)
}

#[test]
fn seeds_are_understood_and_past_findings_do_no_harm() {
    belay_base::fuzzing::replay("ext4", run);
}

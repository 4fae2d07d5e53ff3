//! Detects renames by pairing removed files with added ones: first by identical bytes, then by mostly identical lines.

use std::collections::{HashMap, HashSet};

use belay_base::error::Result;
use belay_store::Hash;
use bstr::ByteSlice;

use super::{Change, FileChange};
use crate::files::{FileKind, Files, Node};

/// Matching by lines compares every pair of files, so it is skipped if either side has more files than this.
const MAX_SIMILAR_CANDIDATES: usize = 100;
const MAX_SIMILAR_BYTES: u64 = 256 << 10;
const MIN_SHARED_LINES: usize = 3;

type Candidates<'a> = Vec<(usize, &'a Node)>;

pub fn detect_renames(files: &mut Vec<FileChange>, old: &Files, new: &Files) -> Result<()> {
    let candidates = |change: Change| -> Candidates {
        let plain = files
            .iter()
            .enumerate()
            .filter(|(_, file)| file.change == change && file.kind == FileKind::File && file.noise.is_none());
        plain.filter_map(|(index, file)| Some((index, file.old.as_ref().or(file.new.as_ref())?))).collect()
    };
    let (mut removed, mut added) = (candidates(Change::Removed), candidates(Change::Added));
    let mut pairs = identical(files, (&removed, old), (&added, new))?;
    let paired: HashSet<usize> = pairs.iter().flat_map(|&(from, to)| [from, to]).collect();
    for side in [&mut removed, &mut added] {
        side.retain(|(index, node)| !paired.contains(index) && (1..=MAX_SIMILAR_BYTES).contains(&node.size));
    }
    if [&removed, &added].iter().all(|side| (1..=MAX_SIMILAR_CANDIDATES).contains(&side.len())) {
        pairs.extend(similar((&removed, old), (&added, new))?);
    }

    for &(from, to) in &pairs {
        files[to].change = Change::Renamed;
        files[to].old_path = Some(files[from].path.clone());
        files[to].old = files[from].old.take();
    }
    files.retain(|file| file.old.is_some() || file.new.is_some());
    Ok(())
}

fn identical(
    files: &[FileChange],
    removed: (&Candidates, &Files),
    added: (&Candidates, &Files),
) -> Result<Vec<(usize, usize)>> {
    let by_content =
        |(side, tree): (&Candidates, &Files), other: &Candidates| -> Result<Vec<(Hash, usize)>> {
            let sizes: HashSet<u64> = other.iter().map(|(_, node)| node.size).collect();
            side.iter()
                .filter(|(_, node)| sizes.contains(&node.size))
                .map(|&(index, node)| Ok((tree.tree.content_id(node)?, index)))
                .collect()
        };
    let (mut sources, mut targets) = (by_content(removed, added.0)?, by_content(added, removed.0)?);
    let mut pairs = Vec::new();
    // Among identical files, one that kept its name is the likelier source. Empty files are paired only by name.
    for by_name in [true, false] {
        let key = |&(content, index): &(Hash, usize)| (content, by_name.then(|| files[index].path.name()));
        let mut waiting: HashMap<_, Vec<(Hash, usize)>> = HashMap::new();
        sources.drain(..).rev().for_each(|source| waiting.entry(key(&source)).or_default().push(source));
        targets.retain(|target| {
            waiting
                .get_mut(&key(target))
                .and_then(Vec::pop)
                .map(|(_, from)| pairs.push((from, target.1)))
                .is_none()
        });
        sources = waiting.into_values().flatten().collect();
        sources.retain(|&(_, index)| files[index].old.as_ref().is_some_and(|node| node.size > 0));
        sources.sort_by_key(|&(_, index)| index);
    }
    Ok(pairs)
}

fn similar(removed: (&Candidates, &Files), added: (&Candidates, &Files)) -> Result<Vec<(usize, usize)>> {
    let line_sets = |(side, files): (&Candidates, &Files)| -> Result<Vec<(usize, HashSet<Hash>)>> {
        let lines = |bytes: Vec<u8>| {
            bytes
                .lines()
                .map(<[u8]>::trim_ascii)
                .filter(|line| line.iter().any(u8::is_ascii_alphanumeric))
                .map(Hash::of)
                .collect()
        };
        side.iter().map(|&(index, node)| Ok((index, lines(files.read(node, MAX_SIMILAR_BYTES)?)))).collect()
    };
    let (sources, targets) = (line_sets(removed)?, line_sets(added)?);
    let mut scored = Vec::new();
    for (from, a) in &sources {
        for (to, b) in &targets {
            let (shared, most) = (a.intersection(b).count(), a.len().max(b.len()));
            if shared >= MIN_SHARED_LINES && shared * 2 > most {
                scored.push((1000 - shared * 1000 / most, *from, *to));
            }
        }
    }
    scored.sort_unstable();
    let mut taken = HashSet::new();
    scored.retain(|&(_, from, to)| !taken.contains(&to) && taken.insert(from) && taken.insert(to));
    Ok(scored.into_iter().map(|(_, from, to)| (from, to)).collect())
}

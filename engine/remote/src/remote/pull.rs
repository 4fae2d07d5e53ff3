//! Makes a mirror of a remote's sandbox, or brings one up to date.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use belay_backends::kinds::{Spec, load_backend};
use belay_base::error::{Error, ErrorKind, Result};
use belay_base::names::SandboxName;
use belay_base::progress::Silent;
use belay_catalog::archive::{Row, Version};
use belay_catalog::kinship::Mirror;
use belay_catalog::sandboxes;
use belay_history::garbage::collect_garbage;
use belay_history::sandbox::{PRIVATE_COPIES, Sandbox};
use belay_history::thinning::prune::tidy_when_due;
use belay_history::tracked::FolderSpec;
use belay_store::{Hash, Rewrite, Sink, Writer, decode, private_directory};
use belay_tracing::Span;

use super::manifest::{Manifest, Share};
use super::open::{Remote, Transferred};
use super::packs::Index;
use crate::intake::{self, Brought, States};
use crate::records::{Header, Kind, Record};

/// What is fetched is committed after this many packs, so that a pull that is cut short loses little.
const PACKS_PER_COMMIT: usize = 16;
const MAX_HISTORY_BYTES: u64 = 2 << 30;
/// How often a pull starts over because a push has replaced what it was reading.
const TRIES: usize = 5;

/// What a mirror was last made from.
#[derive(Default, serde::Serialize, serde::Deserialize)]
struct Pulled {
    lists: Vec<Hash>,
    pieces: HashSet<Hash>,
    /// The last removal whose data this store has erased.
    last_removal: u32,
}

/// Pulls the remote's sandbox `name` into the mirror `local`, which is made if it is not there.
pub fn pull(remote: &Remote, name: &str, local: &SandboxName) -> Result<(Sandbox, Transferred)> {
    let (engine, place, _lock) = (&remote.engine, remote.place(name), remote.lock(name)?);
    let unknown = || {
        Error::new(ErrorKind::UnknownSandbox, format!("{} has no sandbox named {name:?}", remote.name))
            .with_hint(format!("`belay remote show {}` lists them", remote.name))
    };
    let (mut manifest, mut tries) = (remote.manifest(place)?.ok_or_else(unknown)?, 1);
    let (sandbox, changed) = loop {
        match take(remote, &manifest, local).map_err(intake::blame_sender) {
            Ok(taken) => break taken,
            Err(error) if error.kind() == ErrorKind::Archive => {
                let newest = remote.manifest(place)?.ok_or_else(unknown)?;
                if newest.number == manifest.number || tries == TRIES {
                    return Err(error
                        .within(format_args!("cannot pull {name}"))
                        .with_hint(remote.damaged("").hint().unwrap_or_default()));
                }
                (manifest, tries) = (newest, tries + 1);
            }
            Err(error) if error.kind() == ErrorKind::StoreFull => {
                // Give back the room that this pull has taken. If that fails too, the next collection does it.
                let _ = collect_garbage(&engine.with_reporter(Arc::new(Silent)), Rewrite::WhereWorthwhile);
                return Err(error);
            }
            Err(error) => return Err(error),
        }
    };
    let ([_, bytes, requests], head) = (remote.take_counts(), local.checkpoint(sandbox.head_number()?));
    let checkpoints = sandbox.read(|rows| rows.checkpoint_summary())?.0 as usize;
    Ok((
        sandbox,
        Transferred {
            sandbox: local.clone(),
            remote: remote.name.clone(),
            head,
            checkpoints,
            bytes,
            requests,
            changed,
        },
    ))
}

/// The mirror that `manifest` is to update. `None` if the name is free.
fn find_mirror(remote: &Remote, manifest: &Manifest, local: &SandboxName) -> Result<Option<Sandbox>> {
    let sandbox = match remote.engine.sandbox(local.as_str()) {
        Err(error) if error.kind() == ErrorKind::UnknownSandbox => return Ok(None),
        found => found?,
    };
    let (identity, own_length) = sandbox.engine.store.read(|db| {
        Ok((sandbox.rows(db).identity()?, belay_catalog::log::ExportedLogHead::read(db, sandbox.id)?.length))
    })?;
    let why = match &sandbox.mirror {
        None => "is a sandbox of this store, and not a mirror".to_owned(),
        Some(_) if identity != manifest.identity => {
            format!("is a mirror of another sandbox than the one that {} has now", remote.name)
        }
        Some(_) if own_length > manifest.log.length => format!("has later history than {} has", remote.name),
        Some(_) => return Ok(Some(sandbox)),
    };
    Err(Error::new(ErrorKind::NameTaken, format!("{local} {why}"))
        .with_hint("pull under another name with --name"))
}

/// Returns the mirror, and whether it has changed.
fn take(remote: &Remote, manifest: &Manifest, local: &SandboxName) -> Result<(Sandbox, bool)> {
    let (engine, store, known) =
        (&remote.engine, &*remote.engine.store, find_mirror(remote, manifest, local)?);
    let mirror_lock = known.as_ref().map(Sandbox::lock_even_mirror).transpose()?;
    let pulled_name = |sandbox: &Sandbox| format!("mirrors/{}", sandbox.id);
    let pulled: Pulled =
        known.as_ref().and_then(|known| remote.cached(&pulled_name(known))).unwrap_or_default();
    let lease = store.lease(&*engine.reporter)?;
    let is_current = pulled.lists == manifest.history;
    let brought = fetch_objects(remote, &manifest.shares, is_current)?;
    if let Some(known) = known.clone().filter(|_| is_current) {
        return Ok((known, false));
    }

    let pieces = read_history(remote, manifest, &brought)?;
    let of_kind =
        |kind| pieces.iter().flat_map(|(_, records)| records).filter(move |record| record.kind == kind);
    let mut header: Header =
        of_kind(Kind::Header).next().ok_or_else(|| Error::archive("it has no header"))?.json()?;
    header.spec.confine(engine)?;
    if header.identity != manifest.identity
        || known.as_ref().is_some_and(|known| known.kind() != header.spec.backend().kind())
    {
        return Err(Error::archive("its history is that of another sandbox"));
    }
    let mut states = States::new();
    of_kind(Kind::Row).try_for_each(|record| intake::note_state(&header, record, &mut states))?;
    let old = States::from_iter(known.as_ref().map(Sandbox::states).transpose()?.unwrap_or_default());
    let is_new = |number: &_, state: &mut belay_history::state::State| {
        old.get(number).is_none_or(|own| own.to_json() != state.to_json())
    };
    let mut new = States::from_iter(states.extract_if(is_new));
    intake::sanitize(engine, &header, &mut new, &brought)?;
    states.extend(new);

    point_at_nothing(remote, &mut header.spec)?;
    let (spec, mirror) = (
        header.spec.backend().to_json(),
        Mirror { remote: remote.name.clone(), name: manifest.name.clone() },
    );
    let (sandbox, last_removal) = store.write(|db| {
        let id = known.as_ref().map_or_else(|| sandboxes::insert(db, local, &spec), |known| Ok(known.id))?;
        let sandbox = Sandbox {
            engine: engine.clone(),
            id,
            name: local.clone(),
            backend: load_backend(&spec)?,
            mirror: Some(Arc::new(mirror.clone())),
        };
        let (rows, records) = (sandbox.rows(db), of_kind(Kind::Row).map(Record::json::<Row>));

        rows.clear_history().and_then(|()| rows.set_spec(&spec)).and_then(|()| rows.set_mirror(&mirror))?;
        intake::insert_rows(
            (db, &sandbox),
            (&header, Version::Two),
            records.filter(|row| !row.as_ref().is_ok_and(Row::is_viewed_mark)),
            &states,
        )?;
        rows.drop_stale_marks()?;
        let last_removal = rows.last_removal()?;
        Ok((sandbox, last_removal))
    })?;
    private_directory(&sandbox.directory())?;
    update_spans(&sandbox, &header.name, &pieces, &pulled.pieces)?;
    drop((lease, mirror_lock));

    let is_gone = |(number, state): (&_, &belay_history::state::State)| {
        states.get(number).is_none_or(|own| own.to_json() != state.to_json())
    };
    if (known.is_some() && last_removal > pulled.last_removal) || old.iter().any(is_gone) {
        store.drop_old_pages();
        collect_garbage(engine, Rewrite::All)?;
    }
    remote.note_seen(remote.place(&manifest.name), Some(manifest))?;
    remote.cache(
        &pulled_name(&sandbox),
        &Pulled {
            lists: manifest.history.clone(),
            pieces: pieces.iter().map(|(hash, _)| *hash).collect(),
            last_removal,
        },
    )?;
    tidy_when_due(engine);
    Ok((sandbox, true))
}

/// Stores the objects in `shares`, and returns them all. With `skips_history`, only files and machines are looked at.
///
/// A pack is fetched unless this store has written or verified it before, and still has its objects. It is not enough
/// that the store has an object with that hash: the sender could then learn what the store holds by guessing.
fn fetch_objects(remote: &Remote, shares: &[Share], skips_history: bool) -> Result<Brought> {
    let (store, reporter) = (&*remote.engine.store, &*remote.engine.reporter);
    let read = |share: &Share| {
        let (known, missing) = (remote.known_index(share.pack), || remote.damaged(&share.pack.path()));
        let is_verified = known.is_some();
        Ok((known.map_or_else(|| remote.index(share.pack)?.ok_or_else(missing), Ok)?, is_verified))
    };
    let (indexes, stored) = (remote.for_each(shares, read)?, Writer::new(store, reporter)?);
    let (mut brought, mut wanted) = (HashMap::new(), Vec::<(&Share, &Index)>::new());
    for (share, (index, is_verified)) in
        shares.iter().zip(&indexes).filter(|(_, (index, _))| !skips_history || index.history_after.is_none())
    {
        brought.extend(index.objects_in(share).map(|(_, hash, length)| (hash, u64::from(length))));
        wanted.extend(
            (!is_verified || !index.objects_in(share).all(|(_, hash, _)| stored.has(hash)))
                .then_some((share, index)),
        );
    }
    drop(stored);

    let (done, total) = (AtomicU64::new(0), wanted.iter().map(|(_, index)| index.bytes()).sum());
    for batch in wanted.chunks(PACKS_PER_COMMIT) {
        let writer = Writer::new(store, reporter)?;
        let verified = remote.for_each(batch, |&(share, index)| {
            let mut verified = index.clone();
            remote.read_pack(share.pack, index, |slot, bytes| {
                reporter.step(
                    "pulling",
                    done.fetch_add(index.objects[slot].1.into(), Ordering::Relaxed),
                    Some(total),
                )?;
                match bytes {
                    Some(bytes) if share.has(slot) => _ = writer.put(bytes)?,
                    Some(_) => {}
                    None if share.has(slot) => return Err(remote.damaged(&share.pack.path())),
                    None => verified.objects[slot] = (Hash::ZERO, 0),
                }
                Ok(())
            })?;
            Ok(verified)
        })?;
        writer.commit(|_, _| Ok(()))?;
        batch
            .iter()
            .zip(&verified)
            .try_for_each(|((share, _), index)| remote.note_verified(share.pack, index))?;
    }
    Ok(brought)
}

/// Each piece of the history, with its records.
fn read_history(remote: &Remote, manifest: &Manifest, brought: &Brought) -> Result<Vec<(Hash, Vec<Record>)>> {
    let mut budget = MAX_HISTORY_BYTES;
    let mut read = |hash: Hash| {
        let length =
            brought.get(&hash).ok_or_else(|| Error::archive("it has a reference to data that it lacks"))?;
        budget = budget.checked_sub(*length).ok_or_else(|| Error::archive("its records are too large"))?;
        remote.engine.store.get(hash)
    };
    let lists =
        manifest.history.iter().map(|&list| decode::<Vec<Hash>>(&read(list)?)).collect::<Result<Vec<_>>>()?;
    lists.concat().into_iter().map(|piece| Ok((piece, decode(&read(piece)?)?))).collect()
}

/// A mirror has no live files. Its directories are empty ones in the store, so that no path of the sender's is used.
fn point_at_nothing(remote: &Remote, spec: &mut Spec) -> Result<()> {
    let empty = remote.engine.store.directory().join(PRIVATE_COPIES).join(".mirrors");
    for folder in spec.backend().folders() {
        let path = empty.join(folder.index.to_string());
        private_directory(&path)?;
        spec.set_folder(folder.index, FolderSpec { repository: None, ..folder.spec.with_root(&path)? });
    }
    Ok(())
}

/// Adds the spans in the pieces that are not among those `before`, and removes the traces that no piece has.
fn update_spans(
    sandbox: &Sandbox,
    old_name: &str,
    pieces: &[(Hash, Vec<Record>)],
    before: &HashSet<Hash>,
) -> Result<()> {
    let (name, mut all, mut new) = (sandbox.name.as_str(), HashSet::new(), Vec::new());
    for (hash, records) in pieces {
        for record in records.iter().filter(|record| record.kind == Kind::Span) {
            let span = record.json::<Span>();
            all.extend(span.iter().map(|span| span.trace_id.clone()));
            new.extend((!before.contains(hash)).then_some(span));
        }
    }
    let gone = Vec::from_iter(
        sandbox.traces()?.into_iter().map(|trace| trace.trace_id).filter(|id| !all.contains(id)),
    );
    let own = sandbox
        .engine
        .with_spans(|spans| spans.forget_traces(name, &gone).and_then(|()| spans.traces_only_of(name)))?;
    intake::add_spans(sandbox, old_name, new.into_iter(), own);
    Ok(())
}

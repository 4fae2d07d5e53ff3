//! What belay adds to any image, as a last layer: name resolution, the host's certificate authorities, git's
//! settings, and `belay`.

use std::io;

use belay_base::error::{Context, Result};
use belay_base::path::TreePath;
use belay_tree::files::Files;
use belay_wire::NAME_SERVER;
use tar::EntryType;

use crate::account::{Account, Defaults};
use crate::certificates::{Authorities, BUNDLES};
use crate::layers::header;
use crate::stored::Config;

/// The file for the host's certificates. `update-ca-certificates` reads this directory, so it keeps them.
const ADDED: &str = "usr/local/share/ca-certificates/belay-host.crt";
/// The variables that point programs with their own list of certificates at the system's bundle.
const BUNDLE_VARIABLES: [&str; 3] = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT"];
const CLIENT: &str = "usr/local/bin/belay";
const MAX_BUNDLE: u64 = 16 << 20;

/// Returns the extra layer, and the defaults with which programs start in the finished image.
pub fn furnish(image: &Files, config: &Config, trusted: &Authorities) -> Result<(Vec<u8>, Defaults)> {
    let place =
        |path: &str| TreePath::machine_root().resolve(path.as_bytes()).unwrap_or_else(TreePath::machine_root);
    let account =
        Account::find(image, config.user.as_deref().filter(|user| !user.is_empty()).unwrap_or("0"))?;
    let workdir = place(config.working_dir.as_deref().unwrap_or_default());
    let mut files = vec![
        ("etc/hosts", b"127.0.0.1 localhost\n::1 localhost ip6-localhost\n".to_vec()),
        ("etc/resolv.conf", format!("nameserver {NAME_SERVER}\n").into_bytes()),
    ];
    // A mount's files have one owner, and every user of the machine may work on them.
    let git = image.read_path(&place("etc/gitconfig"), MAX_BUNDLE)?.unwrap_or_default();
    let own = format!("[safe]\ndirectory = *\n[include]\npath = {}\n", belay_wire::inside::GIT_SETTINGS);
    files.push(("etc/gitconfig", [own.as_bytes(), &git].concat()));
    let mut env = Vec::new();

    let mut bundles = Vec::new();
    for path in BUNDLES {
        bundles.extend(image.read_path(&place(path), MAX_BUNDLE)?.map(|text| (path, text)));
    }
    let added = trusted.missing_from(bundles.first().map_or(&[], |(_, text)| text));
    if !added.is_empty() {
        env.push(("NODE_EXTRA_CA_CERTS".to_owned(), format!("/{ADDED}")));
        match bundles.first() {
            Some((path, _)) => env.extend(BUNDLE_VARIABLES.map(|name| (name.to_owned(), format!("/{path}")))),
            None => bundles.push((BUNDLES[0], Vec::new())),
        }
        files.extend(
            bundles.into_iter().map(|(path, text)| (path, [&text, &b"\n"[..], added.as_bytes()].concat())),
        );
        files.push((ADDED, added.into_bytes()));
    }
    let settings = config.env.iter().flatten().filter_map(|setting| setting.split_once('='));
    env.extend(settings.map(|(name, value)| (name.to_owned(), value.to_owned())));

    let mut directories = Vec::new();
    for (path, mode, owner) in [(place("tmp"), 0o1777, None), (workdir.clone(), 0o755, Some(&account.user))] {
        directories.extend(image.find(&path, false)?.is_none().then_some((path, mode, owner)));
    }
    let has_belay = image.find(&place(CLIENT), false)?.is_some();
    let pack = || {
        let mut layer = tar::Builder::new(Vec::new());
        for (path, mode, owner) in directories {
            let mut header = header(EntryType::Directory, mode, 0);
            header.set_uid(owner.map_or(0, |user| user.uid.into()));
            header.set_gid(owner.map_or(0, |user| user.gid.into()));
            layer.append_data(&mut header, path.relative(), io::empty())?;
        }
        for (path, data) in files {
            layer.append_data(&mut header(EntryType::Regular, 0o644, data.len()), path, &data[..])?;
        }
        // Use a symlink, so that every fork has the right hostname without a write to its disk.
        layer.append_link(
            &mut header(EntryType::Symlink, 0o777, 0),
            "etc/hostname",
            "/proc/sys/kernel/hostname",
        )?;
        if !has_belay {
            layer.append_link(
                &mut header(EntryType::Symlink, 0o777, 0),
                CLIENT,
                belay_wire::inside::PROGRAM,
            )?;
        }
        layer.into_inner()
    };
    Ok((
        pack().doing("prepare the image")?,
        Defaults { env, workdir, account, entrypoint: config.entrypoint.clone().unwrap_or_default() },
    ))
}

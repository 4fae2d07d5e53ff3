//! Creates containers.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use belay_base::error::{Context, Error, Result};
use belay_base::names::{SandboxName, random};
use belay_base::path::{TreePath, host_path, path_bytes, resolved};
use belay_base::sys::abilities::Ability;
use belay_catalog::sandboxes;
use belay_history::access::Access;
use belay_history::capture::register;
use belay_history::sandbox::{Engine, PRIVATE_COPIES, Sandbox};
use belay_history::tracked::{FolderOptions, FolderSpec};
use belay_net::publish::Publish;
use belay_store::private_directory;

use super::spec::{ContainerSpec, HostTies, LAYER, LiveFolder, Share};
use super::state::ContainerState;
use crate::create::{check_ports_are_free, start_new};
use crate::supervised::network::presets::Wanted;

#[derive(Clone, Debug, Default)]
pub struct ContainerOptions {
    pub project: PathBuf,
    /// What checkpoints leave out of the project and the writable shares.
    pub filters: FolderOptions,
    pub shares: Vec<Share>,
    pub hide: Vec<PathBuf>,
    pub gpu: bool,
    /// The hosts that the container may reach, each written as for `belay sandbox allow`.
    pub allow: Vec<String>,
    pub publish: Vec<Publish>,
}

impl ContainerOptions {
    pub fn new(project: &Path) -> Self {
        Self { project: project.to_owned(), ..Self::default() }
    }
}

/// Creates a container, saves the project as checkpoint 0, and starts it. Nothing in the home is read.
pub fn create_container(engine: &Engine, name: &SandboxName, options: &ContainerOptions) -> Result<Sandbox> {
    Ability::Containers.check()?;
    engine.store.read(|db| sandboxes::check_name_is_free(db, name))?;
    let wanted = options.allow.iter().map(|text| text.parse()).collect::<Result<Vec<Wanted>>>()?;
    check_ports_are_free(&options.publish)?;
    let own = format!("{name}-{}", hex::encode(random::<4>()));
    let storage = engine.store.directory().join(PRIVATE_COPIES).join(&own);
    let registered = new_spec(engine, &storage, options).and_then(|mut spec| {
        spec.copies = Some(own);
        for wanted in wanted {
            let rules = wanted.rules(engine, &spec, &spec.access.policy, true)?;
            spec.access.policy.extend(rules);
        }
        super::init::prepare_layer(&spec, name.as_str())?;
        register(engine, name, &spec, &ContainerState::empty(1 + spec.folders.len()), None)
    });
    let sandbox = registered.inspect_err(|_| _ = belay_tree::handles::remove_tree(&storage))?;
    start_new(&sandbox).map(|()| sandbox)
}

/// Makes the settings of a container whose layer is in `storage`.
pub(super) fn new_spec(engine: &Engine, storage: &Path, options: &ContainerOptions) -> Result<ContainerSpec> {
    let mut host = HostTies { has_gpu: options.gpu, ..HostTies::usual(engine)? };
    let mut folders = vec![live_folder(engine, &options.project, &options.filters)?];
    for Share { path, read_only } in &options.shares {
        let real = path.canonicalize().doing(format_args!("share {}", path.display()))?;
        let refuse = |why: &str, hint: &str| {
            Err(Error::usage(format!("cannot share {}: {why}", path.display())).with_hint(hint))
        };
        match real.metadata().doing(format_args!("share {}", path.display()))?.file_type() {
            _ if engine
                .host
                .settings
                .iter()
                .chain([&engine.host.store])
                .any(|own| real.starts_with(resolved(own))) =>
            {
                return refuse("it is belay's own", "a container never sees belay's store or settings");
            }
            _ if host_path(&host.real_home).starts_with(&real) => {
                return refuse("it is or holds the home directory", "share a directory inside the home");
            }
            kind if *read_only || kind.is_socket() => host.read_only.push(path_bytes(&real).into()),
            kind if kind.is_dir() => folders.push(live_folder(engine, &real, &options.filters)?),
            _ => {
                return refuse(
                    "belay could not undo the writes to a single file",
                    "share its directory, or add :ro",
                );
            }
        }
    }
    for path in &options.hide {
        let path = std::path::absolute(path).doing(format_args!("hide {}", path.display()))?;
        let is_needed = host_path(&host.real_home).starts_with(resolved(&path))
            || folders.iter().any(|own| own.folder.root.path() == resolved(&path));
        if is_needed {
            return Err(Error::usage(format!(
                "cannot hide {}, which the container works in",
                path.display()
            ))
            .with_hint("hide the paths inside it"));
        }
        host.hidden.push(path_bytes(&if path.file_name().is_some() { path } else { resolved(&path) }).into());
    }
    let repository = folders[0].folder.new_repository();
    folders[0].folder.repository = repository
        .filter(|own| folders.iter().all(|share| !own.root.path().starts_with(share.folder.root.path())));
    private_directory(&storage.join(LAYER))?;
    let layer = FolderSpec {
        options: FolderOptions::default(),
        hidden: Vec::new(),
        repository: None,
        ..folders[0].folder.with_root(&storage.join(LAYER))?
    };
    let home = TreePath::machine_root().resolve(&host.real_home).unwrap_or_default();
    let access = Access { published: options.publish.clone(), ..Access::default() };
    let mut spec = ContainerSpec { layer, home, folders, host, access, copies: None };
    spec.check_folders()?;
    let hidden = spec.hidden_paths();
    spec.folders.iter_mut().for_each(|own| own.folder = own.folder.clone().hiding(hidden.iter()));
    Ok(spec)
}

fn live_folder(engine: &Engine, path: &Path, filters: &FolderOptions) -> Result<LiveFolder> {
    let folder = FolderSpec::new(&engine.host, path, filters)?;
    Ok(LiveFolder {
        place: TreePath::machine_root().resolve(path_bytes(folder.root.path())).unwrap_or_default(),
        folder,
    })
}

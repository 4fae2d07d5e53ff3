//! Imports an image: from a registry, an OCI layout, a `docker save` archive, or a root filesystem's tar.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};

use belay_base::error::{Context, Error, Result};
use belay_base::path::TreePath;
use belay_history::sandbox::Engine;
use belay_store::Writer;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::blob::{Blob, bad_image};
use crate::layers;
use crate::layers::{Digest, Expected};
use crate::registry::Registry;
use crate::stored::Config;

const PLATFORM: &str = "linux/amd64";
const MAX_DOCUMENT: u64 = 16 << 20;
/// The most levels of indexes to follow, since an index may point to another index.
const MAX_INDEXES: usize = 4;
const TAG: &str = "org.opencontainers.image.ref.name";

/// An OCI index or manifest.
#[derive(Deserialize)]
struct Document {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: Digest,
    size: u64,
    platform: Option<Platform>,
    annotations: Option<HashMap<String, String>>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
}

#[derive(Deserialize)]
struct Description {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Config>,
    rootfs: Rootfs,
}

#[derive(Deserialize)]
struct Rootfs {
    diff_ids: Option<Vec<Digest>>,
}

/// An entry of a `docker save` archive's `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

pub(crate) enum Source {
    Registry(Box<Registry>),
    Directory(PathBuf),
    /// A tar archive, with the offset and size of each file in it.
    Archive(File, HashMap<TreePath, (u64, u64)>),
}

pub(crate) struct Import<'a> {
    pub engine: &'a Engine,
    pub writer: &'a Writer<'a>,
    /// The tag that selects an image, if a file holds several.
    pub tag: Option<&'a str>,
}

impl Import<'_> {
    pub(crate) fn file(&self, path: &Path) -> Result<(Vec<Blob>, Config)> {
        if path.is_dir() {
            return self.layout(&Source::Directory(path.to_owned()));
        }
        let file = File::open(path).doing("open it")?;
        let size = file.metadata().ok().filter(std::fs::Metadata::is_file).map(|found| found.len());
        let title = "the archive".to_owned();
        let tar =
            layers::fetch(self.engine, file, &Expected { title: title.clone(), size, digests: [None; 2] })?;
        // If the archive cannot be listed, storing it as a layer below reports why.
        let files = list(&tar).unwrap_or_default();
        let source = Source::Archive(tar.try_clone().doing("share a file")?, files);
        match source.document::<Vec<Saved>>("manifest.json") {
            Ok(saved) => self.saved(&source, saved),
            Err(_) if source.open("oci-layout").is_ok() => self.layout(&source),
            Err(_) => match layers::store(self.engine, self.writer, &tar, &title)? {
                (_, true) => Err(wrong_platform("another processor")),
                (layer, _) if layer.size <= 1024 => Err(bad_image("the archive is empty")),
                (layer, _) => Ok((vec![layer], Config::default())),
            },
        }
    }

    pub(crate) fn pull(&self, mut registry: Registry) -> Result<(Vec<Blob>, Config)> {
        let (top, digest) = registry.top()?;
        let top = parse(&whole(top, digest.as_ref(), "its manifest")?, "its manifest")?;
        self.descend(&Source::Registry(Box::new(registry)), top)
    }

    fn layout(&self, source: &Source) -> Result<(Vec<Blob>, Config)> {
        let mut index: Document = source.document("index.json")?;
        let tags =
            |entry: &Descriptor| entry.annotations.iter().filter_map(|all| all.get(TAG)).cloned().collect();
        index.manifests = Some(self.choose(index.manifests.unwrap_or_default(), tags)?);
        self.descend(source, index)
    }

    fn saved(&self, source: &Source, saved: Vec<Saved>) -> Result<(Vec<Blob>, Config)> {
        let chosen = self.choose(saved, |image| image.repo_tags.clone().unwrap_or_default())?;
        let image = chosen.first().ok_or_else(|| bad_image("it holds no image"))?;
        let open = |index: usize| Ok((source.open(&image.layers[index])?, None));
        self.layers(source.document(&image.config)?, image.layers.len(), open)
    }

    /// Keeps the images that have the wanted tag. If no tag was given, all the images must have the same tags.
    fn choose<T>(&self, mut images: Vec<T>, tags: impl Fn(&T) -> Vec<String>) -> Result<Vec<T>> {
        let all: Vec<String> = images.iter().flat_map(&tags).collect();
        let is_wanted = |tag: &str, own: &String| {
            own == tag || own.ends_with(&format!(":{tag}")) || own.ends_with(&format!("/{tag}"))
        };
        images.retain(|image| self.tag.is_none_or(|tag| tags(image).iter().any(|own| is_wanted(tag, own))));
        if (images.is_empty() && self.tag.is_some())
            || images.windows(2).any(|pair| tags(&pair[0]) != tags(&pair[1]))
        {
            return Err(Error::usage(format!("it holds these images: {}", all.join(", ")))
                .with_hint("choose one with PATH:TAG"));
        }
        Ok(images)
    }

    fn descend(&self, source: &Source, mut document: Document) -> Result<(Vec<Blob>, Config)> {
        for _ in 0..MAX_INDEXES {
            let Some(entries) = &document.manifests else { break };
            let platform = |entry: &Descriptor| entry.platform.as_ref().map(Platform::name);
            let Some(entry) =
                entries.iter().find(|entry| platform(entry).is_none_or(|name| name == PLATFORM))
            else {
                let names: Vec<String> =
                    entries.iter().filter_map(platform).filter(|name| !name.starts_with("unknown")).collect();
                return Err(if names.is_empty() {
                    bad_image("it holds no image")
                } else {
                    wrong_platform(&names.join(", "))
                });
            };
            document = parse(
                &whole(source.blob(entry, true)?, Some(&entry.digest), "its manifest")?,
                "its manifest",
            )?;
        }
        let config =
            document.config.ok_or_else(|| bad_image("its manifest is not that of a container image"))?;
        let description = whole(source.blob(&config, false)?, Some(&config.digest), "its configuration")?;
        let listed = document.layers.unwrap_or_default();
        let open = |index: usize| Ok((source.blob(&listed[index], false)?, Some(&listed[index])));
        self.layers(parse(&description, "its configuration")?, listed.len(), open)
    }

    fn layers<'s>(
        &self,
        description: Description,
        count: usize,
        open: impl Fn(usize) -> Result<(Box<dyn Read + 's>, Option<&'s Descriptor>)>,
    ) -> Result<(Vec<Blob>, Config)> {
        if description.platform.name() != PLATFORM {
            return Err(wrong_platform(&description.platform.name()));
        }
        let contents = description.rootfs.diff_ids.unwrap_or_default();
        if contents.len() != count {
            return Err(bad_image("its manifest and its configuration list different layers"));
        }
        let layer = |(index, content)| {
            let title = format!("layer {} of {count}", index + 1);
            let (bytes, listed) = open(index).map_err(|error| error.within(&title))?;
            let (size, digest) = listed.map(|listed| (listed.size, &listed.digest)).unzip();
            let expected = Expected { title, size, digests: [digest, Some(content)] };
            let tar = layers::fetch(self.engine, bytes, &expected)?;
            Ok(layers::store(self.engine, self.writer, &tar, &expected.title)?.0)
        };
        Ok((
            contents.iter().enumerate().map(layer).collect::<Result<_>>()?,
            description.config.unwrap_or_default(),
        ))
    }
}

impl Platform {
    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }
}

impl Source {
    fn blob(&self, wanted: &Descriptor, is_manifest: bool) -> Result<Box<dyn Read + '_>> {
        match self {
            Self::Registry(registry) => registry.open(&wanted.digest, is_manifest),
            _ => self.open(&format!("blobs/{}", wanted.digest.as_str().replace(':', "/"))),
        }
    }

    fn open(&self, name: &str) -> Result<Box<dyn Read + '_>> {
        let missing = || bad_image(format!("it has no {name}"));
        let path = TreePath::default().resolve(name.as_bytes()).ok_or_else(missing)?;
        match self {
            Self::Directory(root) => {
                Ok(Box::new(File::open(root.join(path.relative())).map_err(|_| missing())?))
            }
            Self::Archive(file, files) => {
                let (mut file, &(offset, size)) = (file, files.get(&path).ok_or_else(missing)?);
                file.seek(io::SeekFrom::Start(offset)).doing("read the archive")?;
                Ok(Box::new(file.take(size)))
            }
            Self::Registry(_) => Err(missing()),
        }
    }

    fn document<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        parse(&whole(self.open(name)?, None, name)?, name)
    }
}

/// The offset and size of each file in `tar`. Links are resolved, because Docker saves a repeated layer as a link.
fn list(tar: &File) -> io::Result<HashMap<TreePath, (u64, u64)>> {
    let (mut files, mut links) = (HashMap::new(), Vec::new());
    layers::each_entry(tar, |entry| {
        let Some(path) = TreePath::default().resolve(&entry.path_bytes()) else { return Ok(()) };
        match entry.link_name_bytes() {
            Some(target) => links.extend(
                path.parent().and_then(|parent| parent.resolve(&target)).map(|target| (path, target)),
            ),
            None => drop(files.insert(path, (entry.raw_file_position(), entry.size()))),
        }
        Ok(())
    })?;
    let linked: Vec<_> =
        links.into_iter().filter_map(|(path, target)| Some((path, *files.get(&target)?))).collect();
    files.extend(linked);
    Ok(files)
}

fn whole(source: impl Read, digest: Option<&Digest>, title: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_DOCUMENT).read_to_end(&mut bytes).doing(format_args!("read {title}"))?;
    match digest {
        Some(digest) if *digest != Digest::of(&bytes) => {
            Err(bad_image(format!("{title} is damaged: it does not match its digest")))
        }
        _ => Ok(bytes),
    }
}

fn parse<T: DeserializeOwned>(bytes: &[u8], title: &str) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| bad_image(format!("{title} cannot be read: {error}")))
}

fn wrong_platform(found: &str) -> Error {
    bad_image(format!("it is for {found}, and machines are {PLATFORM}"))
        .with_hint(format!("get it for this architecture, as with `docker pull --platform {PLATFORM}`"))
}

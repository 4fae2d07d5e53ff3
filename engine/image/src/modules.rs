//! Packs a kernel's modules into a layer, for images that have no kernel of their own.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::io::Read;

use object::{Object, ObjectSection};
use rayon::prelude::*;

use crate::layers::{decompress, header};

/// The index files that `modprobe` and the guest agent read. A kernel's package lacks them, so they are generated.
const DEPENDENCIES: &str = "modules.dep";
const ALIASES: &str = "modules.alias";

/// The files of one kernel, by their paths below its directory in `/lib/modules`.
#[derive(Default)]
pub struct Modules {
    release: String,
    pub files: BTreeMap<String, Vec<u8>>,
}

struct Info<'a> {
    path: &'a str,
    needs: Vec<String>,
    aliases: Vec<String>,
}

impl Modules {
    /// Keeps the file if `path` lies in a kernel's directory under `lib/modules`.
    pub(crate) fn offer(&mut self, path: &str, mut file: impl Read) -> io::Result<()> {
        let below = path.trim_start_matches("./").trim_start_matches("usr/").strip_prefix("lib/modules/");
        if let Some((release, path)) = below.and_then(|below| below.split_once('/')) {
            release.clone_into(&mut self.release);
            file.read_to_end(self.files.entry(path.to_owned()).or_default())?;
        }
        Ok(())
    }

    /// Writes the modules as a tar layer. The layer has no entry for `lib`, which may be a symlink and must stay one.
    pub(crate) fn write_layer(mut self, file: &File) -> io::Result<()> {
        if !self.files.contains_key(DEPENDENCIES) {
            let (dependencies, aliases) = self.index()?;
            self.files.extend([
                (DEPENDENCIES.to_owned(), dependencies.into()),
                (ALIASES.to_owned(), aliases.into()),
            ]);
        }
        let mut layer = tar::Builder::new(io::BufWriter::new(file));
        for (path, data) in &self.files {
            let mut header = header(tar::EntryType::Regular, 0o644, data.len());
            layer.append_data(&mut header, format!("lib/modules/{}/{path}", self.release), &data[..])?;
        }
        io::Write::flush(&mut layer.into_inner()?)
    }

    fn index(&self) -> io::Result<(String, String)> {
        let modules: BTreeMap<String, Info> = (self.files.par_iter())
            .filter(|(path, _)| path.contains(".ko"))
            .map(|(path, data)| Ok((name(path), Info::read(path, data)?)))
            .collect::<io::Result<_>>()?;
        let (mut dependencies, mut aliases) = (String::new(), String::new());
        for (name, module) in &modules {
            let mut order = Vec::new();
            load_order(&modules, module, modules.len(), &mut order);
            order.pop();
            order.reverse();
            dependencies += &format!("{}: {}\n", module.path, order.join(" "));
            aliases.extend(module.aliases.iter().map(|alias| format!("alias {alias} {name}\n")));
        }
        Ok((dependencies, aliases))
    }
}

impl<'a> Info<'a> {
    fn read(path: &'a str, data: &[u8]) -> io::Result<Self> {
        let mut elf = Vec::new();
        decompress(data)?.read_to_end(&mut elf)?;
        let elf = object::File::parse(&*elf).map_err(io::Error::other)?;
        let section = elf.section_by_name(".modinfo").and_then(|section| section.data().ok());
        let text = String::from_utf8_lossy(section.unwrap_or_default());
        let values = |key| text.split('\0').filter_map(move |field: &str| field.strip_prefix(key));
        Ok(Self {
            path,
            needs: values("depends=").flat_map(|list| list.split_terminator(',')).map(name).collect(),
            aliases: values("alias=").map(str::to_owned).collect(),
        })
    }
}

/// Appends `module` to `order`, after all the modules that it depends on.
fn load_order<'a>(
    modules: &'a BTreeMap<String, Info>,
    module: &'a Info,
    depth_left: usize,
    order: &mut Vec<&'a str>,
) {
    if depth_left > 0 && !order.contains(&module.path) {
        let needed = module.needs.iter().filter_map(|name| modules.get(name));
        needed.for_each(|needed| load_order(modules, needed, depth_left - 1, order));
        order.push(module.path);
    }
}

pub fn name(path: &str) -> String {
    path.rsplit('/').next().and_then(|file| file.split(".ko").next()).unwrap_or(path).replace('-', "_")
}

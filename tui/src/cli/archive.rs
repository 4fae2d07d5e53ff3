//! The `export` and `import` commands.

use belay_backends::info::info;
use belay_base::error::Result;
use belay_environment as environment;
use belay_history::sandbox::Sandbox;
use belay_view::words;
use belay_view::words::{count, size};
use serde_json::json;

use super::Session;
use super::args::{Export, Import};
use super::sandbox::ties;

/// Whether a machine's memory may leave the store, and the reason if that is belay's choice.
pub(super) fn may_have_memory(
    sandbox: &Sandbox,
    no_memory: bool,
    keep_memory: bool,
) -> Result<(bool, Option<String>)> {
    let is_open = sandbox.capabilities().saves_processes && !no_memory && !keep_memory;
    let exposed = Vec::from_iter(
        is_open.then(|| belay_backends::secrets::exposed(sandbox)).transpose()?.unwrap_or_default(),
    );
    let why_not = (!exposed.is_empty()).then(|| {
        format!(
            "memory is left out, because {} entered the machine; --keep-memory includes it",
            exposed.join(", ")
        )
    });
    Ok((!no_memory && exposed.is_empty(), why_not))
}

pub(super) fn export(session: &Session, export: &Export) -> Result<()> {
    let (of, mut operands) = session.split(&export.operands, 1)?;
    let (console, sandbox, file) = (&session.console, of.sandbox, operands.next("FILE")?);
    let (with_memory, why_not) = may_have_memory(&sandbox, export.no_memory, export.keep_memory)?;
    let exported = belay_remote::export::export(&sandbox, file.as_ref(), with_memory)?;
    why_not.iter().for_each(|text| console.warn(text));
    console.warn(match exported.memory {
        true => "saved memory can hold credentials, as can any file that was ever there; --no-memory leaves memory out",
        false => "it has every saved version of every file, also deleted ones, with any credentials in them",
    });
    let (mut result, file) = (json!(exported), file.display());
    (result["sandbox"], result["file"]) = (json!(sandbox.name()), json!(file.to_string()));
    console.result(&result, || {
        let history = count(exported.checkpoints, "checkpoint");
        console.say(format!("{file} has {} with {history}, in {}", sandbox.name(), size(exported.bytes)))
    });
    Ok(())
}

pub(super) fn import(session: &Session, import: &Import) -> Result<()> {
    let (console, name) = (&session.console, import.name.as_deref().map(str::parse).transpose()?);
    let sandbox = belay_remote::import::import(
        &session.engine,
        &import.file,
        name,
        import.folder.as_deref(),
        &environment::current_directory()?,
    )?;
    let (info, name) = (info(&sandbox)?, sandbox.name());
    console.result(&info, || {
        let history = count(info.checkpoints as usize, "checkpoint");
        console.say(format!("{} {name} ({}) imported with {history}", info.kind, words::place(&info)));
        ties(&info).into_iter().for_each(|(name, text)| console.aside(format!("{name} {text}")));
        if info.capabilities.saves_processes {
            console.aside(format!(
                "it has no network and no published ports; `belay sandbox start {name}` resumes it"
            ));
        }
    });
    Ok(())
}

//! `belay image`: lists and removes images.

use belay_backends::machine::images::{Image, find_image, list_images, remove_image};
use belay_base::error::Result;
use belay_base::sys::abilities::Ability;
use belay_view::Row;
use belay_view::words::{age, size};
use jiff::Timestamp;

use super::Session;
use super::args::ImageCommand;

pub(super) fn run(session: &Session, command: ImageCommand) -> Result<()> {
    let (console, engine) = (&session.console, &session.engine);
    let ImageCommand::Rm { image, consent } = command else { return list(session) };
    let image = find_image(engine, &image)?;
    console.confirm(consent, &format!("remove {}", image.name), || {
        let kept = (!image.sandboxes.is_empty())
            .then(|| format!("  the machines made from it keep working: {}", users(&image)));
        [format!("Remove the image {}?", image.name)].into_iter().chain(kept).map(Row::plain).collect()
    })?;
    let ((), freed) = session.freeing(|| remove_image(engine, &image.name))?;
    console.result(&serde_json::json!({"name": image.name, "removed": true, "freed_bytes": freed}), || {
        console.say(format!("{} is removed, which freed {}", image.name, size(freed)))
    });
    Ok(())
}

fn list(session: &Session) -> Result<()> {
    let (console, images) = (&session.console, list_images(&session.engine)?);
    let row = |image: &Image| {
        let name = if image.default { format!("{} (default)", image.name) } else { image.name.clone() };
        [name, size(image.bytes), format!("{} ago", age(image.created_at, Timestamp::now())), users(image)]
            .map(Row::plain)
    };
    console.result(&images, || match images.is_empty() {
        true if !Ability::Machines.is_here() => console.say("no images"),
        true => console.say("no images yet; `belay setup` builds the default one"),
        false => console.table(["IMAGE", "SIZE", "ADDED", "USED BY"], images.iter().map(row)),
    });
    Ok(())
}

fn users(image: &Image) -> String {
    image.sandboxes.iter().map(|name| name.as_str()).collect::<Vec<_>>().join(", ")
}

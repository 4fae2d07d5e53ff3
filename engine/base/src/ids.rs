//! Ids and numbers, each with a type of its own so that one cannot be passed in place of another.

use rusqlite::types::{Assign, FromSql, FromSqlResult, ToSql, ValueRef};
use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(formatter)
            }
        }

        impl std::str::FromStr for $name {
            type Err = std::num::ParseIntError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.parse().map(Self)
            }
        }

        impl ToSql for $name {
            fn to_sql(&self, column: Assign) -> rusqlite::Result<()> {
                self.0.to_sql(column)
            }
        }

        impl FromSql for $name {
            fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
                <$inner>::column_result(value).map(Self)
            }
        }
    )*};
}

ids! {
    /// A sandbox's id in the catalog. Unlike a name, an id is never reused.
    SandboxId(i64);
    /// The id of an agent's conversation in one sandbox.
    SessionId(i64);
    /// The id of a past rewind, undo, restore or redo.
    MoveId(i64);
    /// A step's id in the catalog, which is unique across sandboxes. Users see the [`StepNumber`] instead.
    StepId(u64);
    /// A checkpoint's place in its sandbox's history. Numbers grow with time and are never reused.
    CheckpointNumber(u64);
    /// The number by which users name a step in its sandbox.
    StepNumber(u64);
    /// The number by which users name a run in its sandbox.
    RunNumber(u64);
    /// The number by which users name a comment in its sandbox.
    CommentNumber(u64);
}

impl CheckpointNumber {
    /// The checkpoint that a sandbox is created with. It is never removed.
    pub const FIRST: Self = Self(0);

    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

//! `stardb backup` and `stardb restore`.

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::Path;

use anyhow::{Context, ensure};
use futures::TryStreamExt;

use crate::client::{connect, explained};
use crate::options::{Backup, Restore};

/// The file gets its name only once it is whole and durable. Only its owner can read it.
pub async fn take(Backup { file, client }: Backup) -> anyhow::Result<()> {
    ensure!(!file.try_exists()?, "{} exists already", file.display());
    let unwritable = || format!("cannot write {}", file.display());
    let folder = std::path::absolute(&file)?.parent().map(Path::to_owned).with_context(unwritable)?;
    let mut temporary = tempfile::NamedTempFile::new_in(&folder).with_context(unwritable)?;
    let client = connect(&client).await?;
    let mut rows = std::pin::pin!(client.query_raw("BACKUP", [0; 0]).await.map_err(explained)?);
    while let Some(row) = rows.try_next().await.map_err(explained)? {
        temporary.write_all(row.try_get(0)?).with_context(unwritable)?;
    }
    temporary.as_file().sync_all().with_context(unwritable)?;
    let bytes = temporary.persist_noclobber(&file).with_context(unwritable)?.metadata()?.len();
    File::open(&folder).and_then(|folder| folder.sync_all()).with_context(unwritable)?;
    Ok(writeln!(std::io::stdout(), "Wrote {bytes} bytes to {}.", file.display())?)
}

pub fn restore(Restore { file, data_dir }: Restore) -> anyhow::Result<()> {
    let source = File::open(&file).with_context(|| format!("cannot read {}", file.display()))?;
    let rows = stardb_storage::backup::restore(BufReader::new(source), &file, data_dir.clone())?;
    Ok(writeln!(std::io::stdout(), "Restored {}, with {rows} rows in its streams.", data_dir.display())?)
}

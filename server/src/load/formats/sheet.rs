//! Spreadsheets: xlsx, xlsb, xls and ods.

use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result};
use calamine::{Data, ExcelDateTime, Reader, SheetVisible};

use super::Origin;

fn instant(cell: &ExcelDateTime) -> String {
    let (year, month, day, hour, minute, second, milli) = cell.to_ymd_hms_milli();
    let date = format!("{year:04}-{month:02}-{day:02}");
    let fraction = if milli > 0 { format!(".{milli:03}") } else { String::new() };
    match cell.as_f64() {
        days if cell.is_duration() || days < 1.0 => {
            format!("{:02}:{minute:02}:{second:02}{fraction}", 24 * days as u64 + u64::from(hour))
        }
        days if days.fract() == 0.0 => date,
        _ => format!("{date} {hour:02}:{minute:02}:{second:02}{fraction}"),
    }
}

/// Writes the visible sheet that has the most cells as CSV. A line's number is that of its row, up to a cell with a line break.
pub(super) fn write(file: &File, out: &mut dyn Write) -> Result<Origin> {
    let mut book = calamine::open_workbook_auto_from_rs(file).context("it is no spreadsheet, or has a password")?;
    let visible = book.sheets_metadata().iter().filter(|sheet| sheet.visible == SheetVisible::Visible);
    let mut sheets = Vec::new();
    for name in Vec::from_iter(visible.map(|sheet| sheet.name.clone())) {
        sheets.extend(Some((book.worksheet_range(&name)?, name)).filter(|(cells, _)| !cells.is_empty()));
    }
    sheets.sort_by_cached_key(|(cells, _)| std::cmp::Reverse(cells.used_cells().count()));
    let ((cells, name), others) = sheets.split_first().context("the file has no rows")?;
    out.write_all(&vec![b'\n'; cells.start().map_or(0, |(row, _)| row as usize)])?;
    let mut out = csv::Writer::from_writer(out);
    for row in cells.rows() {
        out.write_record(row.iter().map(|cell| match cell {
            Data::DateTime(cell) => instant(cell),
            // An ods file has a time of day as PT08H05M00S.
            Data::DurationIso(text) => text.trim_start_matches("PT").trim_end_matches('S').replace(['H', 'M'], ":"),
            other => other.to_string(),
        }))?;
    }
    out.flush()?;
    let others = Vec::from_iter(others.iter().map(|(_, name)| format!("{name:?}")));
    let left_out = if others.is_empty() { String::new() } else { format!(", and not from {}", others.join(" or ")) };
    Ok(Origin { description: format!("the sheet {name:?}{left_out}"), crs: None })
}

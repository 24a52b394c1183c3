//! Reads the usual WKT quickly: a point, a line or polygons, in X and Y. Anything else is left to the general reader.

use geo::{Coord, Geometry, LineString, MultiPolygon, Point, Polygon};

struct Reader<'a>(&'a [u8]);

pub(super) fn read(text: &str) -> Option<Geometry> {
    let (kind, rest) = text.split_at(text.find('(')?);
    let mut reader = Reader(rest.as_bytes());
    let geometry = match kind.trim_ascii_end().to_ascii_uppercase().as_str() {
        "POINT" => Point(<[Coord; 1]>::try_from(reader.list(Reader::coordinate)?).ok()?[0]).into(),
        "LINESTRING" => reader.line()?.into(),
        "POLYGON" => reader.polygon()?.into(),
        "MULTIPOLYGON" => MultiPolygon(reader.list(Reader::polygon)?).into(),
        _ => return None,
    };
    reader.0.is_empty().then_some(geometry)
}

impl Reader<'_> {
    fn accept(&mut self, byte: u8) -> Option<()> {
        self.0 = self.0.trim_ascii_start().strip_prefix(&[byte])?;
        Some(())
    }

    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        self.accept(b'(')?;
        let mut items = vec![item(self)?];
        while self.accept(b',').is_some() {
            items.push(item(self)?);
        }
        self.accept(b')').map(|()| items)
    }

    fn number(&mut self) -> Option<f64> {
        let text = self.0.trim_ascii_start();
        let is_plain = matches!(text, [b'0'..=b'9', ..] | [b'-', b'0'..=b'9', ..]);
        let (number, length) = fast_float2::parse_partial::<f64, _>(text).ok().filter(|_| is_plain)?;
        self.0 = &text[length..];
        number.is_finite().then_some(number)
    }

    fn coordinate(&mut self) -> Option<Coord> {
        let x = self.number().filter(|_| self.0.starts_with(b" "))?;
        Some(Coord { x, y: self.number()? })
    }

    fn line(&mut self) -> Option<LineString> {
        self.list(Self::coordinate).filter(|points| points.len() > 1).map(LineString)
    }

    fn polygon(&mut self) -> Option<Polygon> {
        let mut rings = self.list(|reader| reader.line().filter(|ring| ring.0.len() >= 4 && ring.is_closed()))?;
        Some(Polygon::new(rings.remove(0), rings))
    }
}

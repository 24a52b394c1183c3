//! Finds the H3 cells of many points.
//!
//! Projecting a point is costly, and neighbouring rows mostly share a cell. So a point is first tested against the
//! outlines of the last few cells, each shrunk by more than its edges bend in longitude and latitude.

use foldhash::HashMap;
use h3o::{CellIndex, LatLng, Resolution};

const RECENT_CELLS: usize = 6;

/// A cell, and a line `a x + b y + c = 0` for each edge with the inside on its positive side.
#[derive(Clone, Copy)]
struct Hexagon {
    cell: CellIndex,
    edges: [[f64; 3]; 6],
}

impl Hexagon {
    /// `None` for a cell that is large, near a pole or the antimeridian, or not a plain hexagon.
    fn of(cell: CellIndex) -> Option<Self> {
        let corners = <[LatLng; 6]>::try_from(&cell.boundary()[..]).ok()?;
        let is_plain = |corner: &LatLng| corner.lat().abs() < 80.0 && corner.lng().abs() < 179.0;
        if cell.resolution() < Resolution::Four || cell.is_pentagon() || !corners.iter().all(is_plain) {
            return None;
        }
        let edges = std::array::from_fn(|edge| {
            let (from, to) = (corners[edge], corners[(edge + 1) % 6]);
            let (across, along) = (to.lng() - from.lng(), to.lat() - from.lat());
            let length = across.hypot(along);
            // A great circle leaves its chord by less than this, in degrees.
            let margin = length * length.to_radians() * (1.0 + from.lat_radians().tan().abs()) + 1e-9;
            let (a, b) = (-along / length, across / length);
            [a, b, -a * from.lng() - b * from.lat() - margin]
        });
        (cell.icosahedron_faces().len() == 1).then_some(Self { cell, edges })
    }

    #[inline]
    fn surely_has(&self, x: f64, y: f64) -> bool {
        self.edges.iter().fold(true, |inside, [a, b, c]| inside & (a * x + b * y + c > 0.0))
    }
}

/// The cell of each point, or `None` if the resolution or a point is invalid.
pub fn h3_cells(x: &[f64], y: &[f64], resolution: i32) -> Option<Vec<CellIndex>> {
    /// An outline costs as much as this many projections.
    const HITS_BEFORE_OUTLINE: u32 = 3;
    let resolution = Resolution::try_from(u8::try_from(resolution).ok()?).ok()?;
    let mut known: HashMap<CellIndex, (u32, Option<Hexagon>)> = HashMap::default();
    let mut recent: Vec<Hexagon> = Vec::new();
    let cell = |(x, y): (&f64, &f64)| {
        if let Some(found) = recent.iter().position(|hexagon| hexagon.surely_has(*x, *y)) {
            recent.swap(0, found);
            return Some(recent[0].cell);
        }
        let cell = LatLng::new(*y, *x).ok()?.to_cell(resolution);
        let (hits, outline) = known.entry(cell).or_default();
        *hits += 1;
        if *hits == HITS_BEFORE_OUTLINE {
            *outline = Hexagon::of(cell);
        }
        if let Some(outline) = outline.filter(|_| recent.iter().all(|hexagon| hexagon.cell != cell)) {
            recent.truncate(RECENT_CELLS - 1);
            recent.insert(0, outline);
        }
        Some(cell)
    };
    x.iter().zip(y).map(cell).collect()
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn points_near_the_edges_of_a_known_cell_get_the_cells_that_projecting_gives() {
        let mut random = StdRng::seed_from_u64(21);
        let mut outlined = 0;
        for _ in 0..400 {
            let resolution = Resolution::try_from(random.random_range(0..16_u8)).unwrap();
            let place = LatLng::new(random.random_range(-89.0..89.0), random.random_range(-180.0..180.0)).unwrap();
            let cell = place.to_cell(resolution);
            let (centre, corners) = (LatLng::from(cell), cell.boundary());
            outlined += usize::from(Hexagon::of(cell).is_some_and(|own| own.surely_has(centre.lng(), centre.lat())));
            let mut points = vec![(centre.lng(), centre.lat()); 4];
            for _ in 0..60 {
                let edge = random.random_range(0..corners.len());
                let (from, to) = (corners[edge], corners[(edge + 1) % corners.len()]);
                let along = random.random::<f64>();
                let out = 1.0 + random.random_range(-1.0..1.0) * 0.1_f64.powi(random.random_range(1..9));
                let place =
                    |of: fn(LatLng) -> f64| of(centre) + out * (of(from) + along * (of(to) - of(from)) - of(centre));
                points.extend([(place(LatLng::lng), place(LatLng::lat)), points[0]]);
            }
            let expected = points.iter().map(|(x, y)| LatLng::new(*y, *x).unwrap().to_cell(resolution));
            let (x, y): (Vec<_>, Vec<_>) = points.iter().copied().unzip();
            assert_eq!(h3_cells(&x, &y, u8::from(resolution).into()).unwrap(), expected.collect::<Vec<_>>());
        }
        assert!(outlined > 200, "{outlined}");
    }
}

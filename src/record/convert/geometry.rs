//! Points and PostGIS values as GeoJSON.
//!
//! The cluster refuses GeoJSON with no coordinates, so an empty geometry is null and the empty
//! parts of any other are left out.

use super::{ConvertError, NULL, Result, number, separate, write_counted_null};

pub(super) const MAX_DEPTH: usize = 32;

const INVALID: ConvertError = ConvertError::Invalid("geometry");

/// Writes Postgres's own `(x,y)`.
pub(super) fn write_point(text: &[u8], out: &mut Vec<u8>, nulled: &mut u64) -> Result {
    let [b'(', pair @ .., b')'] = text else {
        return Err(INVALID);
    };
    let comma = memchr::memchr(b',', pair).ok_or(INVALID)?;
    let (x, y) = (&pair[..comma], &pair[comma + 1..]);
    if number::is_not_finite(x) || number::is_not_finite(y) {
        write_counted_null(out, nulled);
        return Ok(());
    }
    out.extend_from_slice(br#"{"type":"Point","coordinates":["#);
    number::write(x, out, nulled)?;
    out.push(b',');
    number::write(y, out, nulled)?;
    out.extend_from_slice(b"]}");
    Ok(())
}

/// Writes PostGIS's extended well-known binary, which it prints in hexadecimal.
pub(super) fn write_ewkb(text: &[u8], out: &mut Vec<u8>, nulled: &mut u64) -> Result {
    let start = out.len();
    let mut ewkb = Ewkb {
        digits: text,
        out,
        all_finite: true,
    };
    let has_coordinates = ewkb.geometry(0)?;
    if !ewkb.digits.is_empty() {
        return Err(INVALID);
    }
    if !ewkb.all_finite {
        out.truncate(start);
        write_counted_null(out, nulled);
    } else if !has_coordinates {
        out.truncate(start);
        out.extend_from_slice(NULL);
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Point,
    LineString,
    Polygon,
    MultiPoint,
    MultiLineString,
    MultiPolygon,
    Collection,
}

impl Shape {
    fn from_code(code: u32) -> Result<Self> {
        const POLYHEDRAL_SURFACE: u32 = 15;
        const TRIANGULATED_NETWORK: u32 = 16;
        const TRIANGLE: u32 = 17;
        Ok(match code {
            1 => Self::Point,
            2 => Self::LineString,
            3 | TRIANGLE => Self::Polygon,
            4 => Self::MultiPoint,
            5 => Self::MultiLineString,
            6 | POLYHEDRAL_SURFACE | TRIANGULATED_NETWORK => Self::MultiPolygon,
            7 => Self::Collection,
            8..=14 => return Err(ConvertError::Curve),
            _ => return Err(INVALID),
        })
    }

    fn opening(self) -> &'static [u8] {
        match self {
            Self::Point => br#"{"type":"Point","coordinates":"#,
            Self::LineString => br#"{"type":"LineString","coordinates":"#,
            Self::Polygon => br#"{"type":"Polygon","coordinates":"#,
            Self::MultiPoint => br#"{"type":"MultiPoint","coordinates":"#,
            Self::MultiLineString => br#"{"type":"MultiLineString","coordinates":"#,
            Self::MultiPolygon => br#"{"type":"MultiPolygon","coordinates":"#,
            Self::Collection => br#"{"type":"GeometryCollection","geometries":"#,
        }
    }
}

#[derive(Clone, Copy)]
struct Header {
    shape: Shape,
    big_endian: bool,
    has_height: bool,
    has_measure: bool,
}

/// Methods that write tell whether they met any coordinates. If not, the caller takes it back.
struct Ewkb<'a> {
    digits: &'a [u8],
    out: &'a mut Vec<u8>,
    all_finite: bool,
}

impl Ewkb<'_> {
    /// The next bytes, least significant first.
    fn read<const N: usize>(&mut self, big_endian: bool) -> Result<[u8; N]> {
        let digits = self.digits.split_off(..2 * N).ok_or(INVALID)?;
        let mut bytes = [0; N];
        hex::decode_to_slice(digits, &mut bytes).map_err(|_| INVALID)?;
        if big_endian {
            bytes.reverse();
        }
        Ok(bytes)
    }

    fn header(&mut self) -> Result<Header> {
        const HEIGHT: u32 = 1 << 31;
        const MEASURE: u32 = 1 << 30;
        const SRID: u32 = 1 << 29;
        let big_endian = self.read(false)? == [0];
        let code = u32::from_le_bytes(self.read(big_endian)?);
        if code & SRID != 0 {
            self.read::<4>(big_endian)?;
        }
        Ok(Header {
            shape: Shape::from_code(code & !(HEIGHT | MEASURE | SRID))?,
            big_endian,
            has_height: code & HEIGHT != 0,
            has_measure: code & MEASURE != 0,
        })
    }

    fn geometry(&mut self, depth: usize) -> Result<bool> {
        if depth > MAX_DEPTH {
            return Err(ConvertError::DeepGeometry);
        }
        let header = self.header()?;
        self.out.extend_from_slice(header.shape.opening());
        let has_coordinates = self.contents(header, depth)?;
        self.out.push(b'}');
        Ok(has_coordinates)
    }

    fn contents(&mut self, header: Header, depth: usize) -> Result<bool> {
        let line = |ewkb: &mut Self| ewkb.list(header, |ewkb| ewkb.position(header));
        let parts = |ewkb: &mut Self, shape| {
            ewkb.list(header, |ewkb| match ewkb.header()? {
                part if part.shape == shape => ewkb.contents(part, depth),
                _ => Err(INVALID),
            })
        };
        match header.shape {
            Shape::Point => self.position(header),
            Shape::LineString => line(self),
            Shape::Polygon => self.list(header, line),
            Shape::MultiPoint => parts(self, Shape::Point),
            Shape::MultiLineString => parts(self, Shape::LineString),
            Shape::MultiPolygon => parts(self, Shape::Polygon),
            Shape::Collection => self.list(header, |ewkb| ewkb.geometry(depth + 1)),
        }
    }

    fn list(&mut self, header: Header, item: impl Fn(&mut Self) -> Result<bool>) -> Result<bool> {
        let mut has_coordinates = false;
        self.out.push(b'[');
        for _ in 0..u32::from_le_bytes(self.read(header.big_endian)?) {
            let start = self.out.len();
            separate(self.out);
            if item(self)? {
                has_coordinates = true;
            } else {
                self.out.truncate(start);
            }
        }
        self.out.push(b']');
        Ok(has_coordinates)
    }

    fn position(&mut self, header: Header) -> Result<bool> {
        let mut axes = [0.0; 3];
        let axes = &mut axes[..2 + usize::from(header.has_height)];
        for axis in axes.iter_mut() {
            *axis = f64::from_le_bytes(self.read(header.big_endian)?);
        }
        if header.has_measure {
            self.read::<8>(header.big_endian)?;
        }
        // This is how an empty point is spelled.
        if header.shape == Shape::Point && axes.iter().all(|axis| axis.is_nan()) {
            return Ok(false);
        }
        self.all_finite &= axes.iter().all(|axis| axis.is_finite());
        serde_json::to_writer(&mut *self.out, axes).map_err(|_| INVALID)?;
        Ok(true)
    }
}

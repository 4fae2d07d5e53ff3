//! Renders a terminal's screen as PNG and GIF images.

use std::collections::HashMap;
use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use fontdue::{Font, FontSettings, Metrics};

type Rgb = [u8; 3];

/// Regular, bold and italic, then two fallback fonts for the symbols that the first three lack.
const FONTS: [&str; 5] = [
    "/usr/share/fonts/truetype/jetbrains-mono/JetBrainsMono-Regular.ttf",
    "/usr/share/fonts/truetype/jetbrains-mono/JetBrainsMono-Bold.ttf",
    "/usr/share/fonts/truetype/jetbrains-mono/JetBrainsMono-Italic.ttf",
    "/usr/share/fonts/truetype/dejavu/DejaVuSansMono.ttf",
    "/usr/share/fonts/truetype/dejavu/DejaVuSans.ttf",
];

#[derive(Clone)]
pub(crate) struct Picture {
    width: usize,
    height: usize,
    pixels: Vec<Rgb>,
}

pub(crate) struct Painter {
    fonts: Vec<Font>,
    glyphs: HashMap<(usize, char), (Metrics, Vec<u8>)>,
    /// A cell's width and height.
    cell: (usize, usize),
}

impl Painter {
    pub(crate) fn new(cell_width: usize) -> Self {
        let load = |path: &str| {
            let bytes = std::fs::read(path).unwrap_or_else(|_| {
                panic!("{path} is missing; install fonts-jetbrains-mono and fonts-dejavu-core")
            });
            Font::from_bytes(bytes, FontSettings::default()).unwrap()
        };
        Self {
            fonts: FONTS.map(load).into(),
            glyphs: HashMap::new(),
            cell: (cell_width, cell_width * 11 / 5),
        }
    }

    /// Renders `screen`, which must use a theme that sets RGB colours for everything.
    pub(crate) fn paint(&mut self, screen: &vt100::Screen) -> Picture {
        let exact = |colour| {
            if let vt100::Color::Rgb(red, green, blue) = colour { Some([red, green, blue]) } else { None }
        };
        let (rows, columns, (width, height)) = (screen.size().0.get(), screen.size().1.get(), self.cell);
        let ground = exact(screen.cell(1, 0).unwrap().bgcolor()).expect("the theme has a background");
        let size = ((usize::from(columns) + 3) * width, usize::from(rows) * height + 3 * width);
        let mut picture = Picture { width: size.0, height: size.1, pixels: vec![ground; size.0 * size.1] };
        let cells = (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column)));
        let placed = cells.map(|(row, column)| {
            (
                screen.cell(row, column).unwrap(),
                (usize::from(column) * width + width * 3 / 2, usize::from(row) * height + width * 3 / 2),
            )
        });
        for (cell, corner) in placed.clone() {
            picture.cover(corner, self.cell, exact(cell.bgcolor()).unwrap_or(ground), |_, _| 1.0);
        }
        for (cell, corner) in placed {
            let (Some(c), Some(ink)) = (cell.contents().chars().next(), exact(cell.fgcolor())) else {
                continue;
            };
            if cell.underline() {
                picture.cover(
                    (corner.0, corner.1 + height * 7 / 8),
                    (width, width.div_ceil(10)),
                    ink,
                    |_, _| 1.0,
                );
            }
            match shape(c, self.cell) {
                Some(shape) => picture.cover(corner, self.cell, ink, shape),
                None => self.glyph(
                    &mut picture,
                    corner,
                    c,
                    if cell.bold() { 1 } else { 2 * usize::from(cell.italic()) },
                    ink,
                ),
            }
        }
        picture
    }

    fn glyph(&mut self, picture: &mut Picture, corner: (usize, usize), c: char, face: usize, ink: Rgb) {
        let (fonts, (width, height)) = (&self.fonts, self.cell);
        let font = [face, 3, 4].into_iter().find(|&font| fonts[font].has_glyph(c)).unwrap_or(0);
        let (metrics, coverage) =
            self.glyphs.entry((font, c)).or_insert_with(|| fonts[font].rasterize(c, width as f32 / 0.6));
        let left = corner.0 as i32 + metrics.xmin + (width as i32 - metrics.advance_width.round() as i32) / 2;
        let top = (corner.1 + height * 77 / 100) as i32 - metrics.height as i32 - metrics.ymin;
        picture.cover((left as usize, top as usize), (metrics.width, metrics.height), ink, |x, y| {
            f32::from(coverage[y * metrics.width + x]) / 255.0
        });
    }
}

/// Returns the pixel coverage of a line or block character. As in terminals, these are drawn without the font, so that
/// neighbouring cells join up.
fn shape(c: char, (width, height): (usize, usize)) -> Option<Box<dyn Fn(usize, usize) -> f32>> {
    let stroke = width.div_ceil(10);
    let (middle_x, middle_y) = ((width - stroke) / 2, (height - stroke) / 2);
    let arms = move |[up, down, left, right]: [bool; 4], x: usize, y: usize| {
        let upright = (middle_x..middle_x + stroke).contains(&x)
            && ((up && y < middle_y + stroke) || (down && y >= middle_y));
        let level = (middle_y..middle_y + stroke).contains(&y)
            && ((left && x < middle_x + stroke) || (right && x >= middle_x));
        f32::from(upright || level)
    };
    let lines =
        |directions| Some(Box::new(move |x, y| arms(directions, x, y)) as Box<dyn Fn(usize, usize) -> f32>);
    let corner = |right: f32, down: f32| {
        let radius = middle_x as f32;
        let curve = move |x: usize, y: usize| {
            let from_middle =
                |at: usize, middle: usize| at as f32 + 0.5 - middle as f32 - stroke as f32 / 2.0;
            let (dx, dy) =
                (from_middle(x, middle_x) * right - radius, from_middle(y, middle_y) * down - radius);
            (stroke as f32 / 2.0 + 0.5 - (dx.min(0.0).hypot(dy.min(0.0)) - radius).abs()).clamp(0.0, 1.0)
        };
        Some(Box::new(curve) as Box<dyn Fn(usize, usize) -> f32>)
    };
    match c {
        '─' => lines([false, false, true, true]),
        '│' => lines([true, true, false, false]),
        '├' => lines([true, true, false, true]),
        '┼' => lines([true; 4]),
        '╭' => corner(1.0, 1.0),
        '╮' => corner(-1.0, 1.0),
        '╰' => corner(1.0, -1.0),
        '╯' => corner(-1.0, -1.0),
        '▆' => Some(Box::new(move |_, y| f32::from(y * 4 >= height))),
        '░' => Some(Box::new(|_, _| 0.25)),
        '█'..='▏' => {
            let eighths = 8 - (c as usize - '█' as usize);
            Some(Box::new(move |x, _| f32::from(x * 8 < width * eighths)))
        }
        _ => None,
    }
}

impl Picture {
    fn cover(
        &mut self,
        corner: (usize, usize),
        size: (usize, usize),
        colour: Rgb,
        share: impl Fn(usize, usize) -> f32,
    ) {
        for (x, y) in (0..size.1).flat_map(|y| (0..size.0).map(move |x| (x, y))) {
            let (pixel, share) = (&mut self.pixels[(corner.1 + y) * self.width + corner.0 + x], share(x, y));
            *pixel = std::array::from_fn(|i| {
                (f32::from(colour[i]) * share + f32::from(pixel[i]) * (1.0 - share)).round() as u8
            });
        }
    }

    pub(crate) fn write_png(&self, path: &Path) {
        let mut encoder = png::Encoder::new(
            BufWriter::new(File::create(path).unwrap()),
            self.width as u32,
            self.height as u32,
        );
        encoder.set_color(png::ColorType::Rgb);
        encoder.set_compression(png::Compression::High);
        encoder.set_filter(png::Filter::NoFilter);
        encoder.write_header().unwrap().write_image_data(self.pixels.as_flattened()).unwrap();
    }
}

/// Writes an animation. Each frame is a picture and how long it is shown, in hundredths of a second.
pub(crate) fn write_gif(frames: &[(Picture, u16)], path: &Path) {
    // The commonest colours are kept exactly, so that flat areas stay flat and the same from frame to frame.
    let mut counts: HashMap<Rgb, usize> = HashMap::new();
    frames
        .iter()
        .flat_map(|(picture, _)| &picture.pixels)
        .for_each(|pixel| *counts.entry(*pixel).or_default() += 1);
    let mut colours: Vec<Rgb> = counts.keys().copied().collect();
    colours.sort_by_key(|colour| (std::cmp::Reverse(counts[colour]), *colour));
    let distance =
        |a: &Rgb, b: &Rgb| a.iter().zip(b).map(|(a, b)| u32::from(a.abs_diff(*b)).pow(2)).sum::<u32>();
    let mut palette: Vec<Rgb> = Vec::new();
    for (rank, colour) in colours.iter().enumerate() {
        if palette.len() < 255 && (rank < 24 || palette.iter().all(|kept| distance(kept, colour) > 150)) {
            palette.push(*colour);
        }
    }
    let nearest = |colour: &Rgb| {
        (0..palette.len()).min_by_key(|&index| distance(&palette[index], colour)).unwrap() as u8
    };
    let indexes: HashMap<Rgb, u8> = colours.iter().map(|colour| (*colour, nearest(colour))).collect();
    let unchanged = palette.len() as u8;
    palette.push([0; 3]);

    let (width, height) = (frames[0].0.width as u16, frames[0].0.height as u16);
    let mut encoder =
        gif::Encoder::new(BufWriter::new(File::create(path).unwrap()), width, height, palette.as_flattened())
            .unwrap();
    encoder.set_repeat(gif::Repeat::Infinite).unwrap();
    for (number, (picture, delay)) in frames.iter().enumerate() {
        let is_same = |at: usize| number > 0 && frames[number - 1].0.pixels[at] == picture.pixels[at];
        let pixels: Vec<u8> = picture
            .pixels
            .iter()
            .enumerate()
            .map(|(at, pixel)| if is_same(at) { unchanged } else { indexes[pixel] })
            .collect();
        let frame = gif::Frame::from_indexed_pixels(width, height, pixels, Some(unchanged));
        encoder
            .write_frame(&gif::Frame { delay: *delay, dispose: gif::DisposalMethod::Keep, ..frame })
            .unwrap();
    }
}

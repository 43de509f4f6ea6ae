//! Plots, as SVG. They have a white ground of their own, so they suit a page of any colour.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use serde::{Deserialize, Serialize};

use crate::history::History;

/// The validation loss at one moment of a run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub step: u64,
    /// Of training alone, without validation.
    pub seconds: f64,
    pub loss: f64,
}

const TRAINING: RGBColor = RGBColor(31, 119, 180);
const VALIDATION: RGBColor = RGBColor(217, 95, 2);
/// Okabe and Ito's palette, which colour-blind readers can tell apart, without its faint yellow.
const PALETTE: [RGBColor; 7] = [
    RGBColor(0, 0, 0),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
];
const PANEL_HEIGHT: u32 = 430;
const FONT: (&str, u32) = ("sans-serif", 16);

/// Room for the names of the weights, which all panels of a run leave so that their steps line up.
const LABEL_WIDTH: u32 = 150;
/// The ratios of update to weight at the two ends of the heat map's colours, as powers of ten.
const RATIO_EXPONENTS: (f64, f64) = (-5.0, 0.0);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// Draws one run: its loss, the norm of its gradient, and how far each weight moved.
pub fn run(title: &str, losses: &[f32], val_loss: f32, history: &History) -> Result<String> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (900, 1160)).into_drawing_area();
    area.fill(&WHITE)?;
    let (top, rest) = area.split_vertically(380);
    let (middle, bottom) = rest.split_vertically(240);
    loss_panel(&top, title, losses, val_loss)?;
    norm_panel(&middle, history)?;
    ratio_panel(&bottom, history)?;
    area.present()?;
    drop((top, middle, bottom, rest, area));
    Ok(svg)
}

fn norm_panel(area: &Area, history: &History) -> Result<()> {
    let each =
        || (1..).zip(&history.steps).map(|(step, it)| (step, f64::from(it[0]), it[1] == 1.0));
    let all = || each().filter(|it| it.1.is_normal());
    let norms = || all().map(|(step, norm, _)| (step, norm));
    let [bottom, top] =
        [f64::min, f64::max].map(|pick| norms().map(|it| it.1).reduce(pick).unwrap_or(1.0));
    let mut chart = ChartBuilder::on(area)
        .margin(20)
        .x_label_area_size(25)
        .y_label_area_size(LABEL_WIDTH)
        .build_cartesian_2d(0..history.steps.len(), (bottom / 2.0..top * 2.0).log_scale())?;
    chart
        .configure_mesh()
        .y_desc("gradient norm (x: skipped)")
        .label_style(FONT)
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .draw()?;
    chart.draw_series(LineSeries::new(norms(), TRAINING))?;
    let skips = all().filter(|it| it.2);
    chart.draw_series(
        skips.map(|(step, norm, _)| Cross::new((step, norm), 5, VALIDATION.stroke_width(2))),
    )?;
    Ok(())
}

fn ratio_panel(area: &Area, history: &History) -> Result<()> {
    let ((least, most), weights) = (RATIO_EXPONENTS, &history.names);
    let mut chart = ChartBuilder::on(area)
        .caption(format!("update / weight, from 1e{least} (dark) to 1e{most} (light)"), FONT)
        .margin(20)
        .x_label_area_size(45)
        .y_label_area_size(LABEL_WIDTH)
        .build_cartesian_2d(0..history.steps.len(), (0..weights.len() - 1).into_segmented())?;
    let name = |row: &SegmentValue<usize>| match row {
        SegmentValue::CenterOf(row) => weights.get(*row).cloned().unwrap_or_default(),
        _ => String::new(),
    };
    chart
        .configure_mesh()
        .disable_mesh()
        .x_desc("step")
        .x_label_style(FONT)
        .y_labels(weights.len())
        .y_label_formatter(&name)
        .draw()?;
    let interval = history.interval as usize;
    for (step, ratios) in (0..).step_by(interval).zip(history.ratios.chunks(weights.len())) {
        let end = history.steps.len().min(step + interval);
        let known = ratios.iter().enumerate().filter(|(_, ratio)| !ratio.is_nan());
        chart.draw_series(known.map(|(row, &ratio)| {
            let share = (f64::from(ratio).log10().clamp(least, most) - least) / (most - least);
            let corners = [(step, SegmentValue::Exact(row)), (end, SegmentValue::Exact(row + 1))];
            Rectangle::new(corners, ViridisRGB::get_color(share).filled())
        }))?;
    }
    Ok(())
}

/// The training loss of each step, and the validation loss at the end.
fn loss_panel(area: &Area, title: &str, losses: &[f32], val_loss: f32) -> Result<()> {
    let points = || (1..).zip(losses.iter().copied()).filter(|(_, loss)| loss.is_finite());
    let top = points().fold(val_loss, |top, (_, loss)| top.max(loss));
    let bottom = points().fold(val_loss, |bottom, (_, loss)| bottom.min(loss));
    let steps = losses.len();

    let mut chart = ChartBuilder::on(area)
        .caption(title, ("sans-serif", 24))
        .margin(20)
        .x_label_area_size(45)
        .y_label_area_size(LABEL_WIDTH)
        .build_cartesian_2d(0..steps, (bottom - 0.2).max(0.0)..top + 0.2)?;
    chart
        .configure_mesh()
        .x_desc("step")
        .y_desc("loss (nats per byte)")
        .label_style(FONT)
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .draw()?;
    chart
        .draw_series(LineSeries::new(points(), TRAINING))?
        .label("training")
        .legend(|(x, y)| PathElement::new([(x, y), (x + 20, y)], TRAINING));
    chart
        .draw_series([Circle::new((steps, val_loss), 5, VALIDATION.filled())])?
        .label(format!("validation: {val_loss:.3}"))
        .legend(|(x, y)| Circle::new((x + 10, y), 5, VALIDATION.filled()));
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .label_font(FONT)
        .background_style(WHITE)
        .draw()?;
    Ok(())
}

/// A label for the legend, and the points of a run.
type Curve<'a> = (String, &'a [Point]);

/// Draws validation loss against steps and, beside that, against time.
pub fn race(curves: &[Curve]) -> Result<String> {
    let mut svg = String::new();
    let height = PANEL_HEIGHT + 10 + 22 * curves.len().div_ceil(3) as u32;
    let area = SVGBackend::with_string(&mut svg, (1000, height)).into_drawing_area();
    area.fill(&WHITE)?;
    let (panels, key) = area.split_vertically(PANEL_HEIGHT);
    let (left, right) = panels.split_horizontally(500);
    race_panel(&left, curves, "step", |point| point.step as f64)?;
    race_panel(&right, curves, "seconds of training", |point| point.seconds)?;
    // Below the panels, since curves can pass anywhere in them.
    for (index, (label, _)) in curves.iter().enumerate() {
        let (x, y) = (76 + 300 * (index % 3) as i32, 10 + 22 * (index / 3) as i32);
        key.draw(&PathElement::new([(x, y), (x + 20, y)], colour(index).stroke_width(2)))?;
        key.draw(&Text::new(label.as_str(), (x + 28, y - 6), FONT))?;
    }
    area.present()?;
    drop((left, right, panels, key, area));
    Ok(svg)
}

fn colour(index: usize) -> RGBAColor {
    PALETTE.get(index).map_or(Palette99::pick(index).to_rgba(), Color::to_rgba)
}

fn race_panel(area: &Area, curves: &[Curve], x_name: &str, x: fn(&Point) -> f64) -> Result<()> {
    // The first quarter of a run is so steep that showing all of it would flatten the rest.
    let shown = || curves.iter().flat_map(|(_, points)| &points[points.len() / 4..]);
    let highest = shown().map(|point| point.loss).fold(0.0, f64::max);
    let lowest = shown().map(|point| point.loss).fold(highest, f64::min);
    let margin = 0.04 * (highest - lowest).max(0.1);
    let (bottom, top) = (lowest - margin, highest + margin);
    let end = shown().map(x).reduce(f64::max).unwrap_or(1.0);

    let mut chart = ChartBuilder::on(area)
        .margin(16)
        .x_label_area_size(45)
        .y_label_area_size(60)
        .build_cartesian_2d(0.0..1.03 * end, bottom..top)?;
    chart
        .configure_mesh()
        .x_desc(x_name)
        .y_desc("validation loss (nats per byte)")
        .x_labels(8)
        .x_label_formatter(&|x| format!("{}", *x as f32))
        .label_style(FONT)
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .draw()?;
    for (index, (_, points)) in curves.iter().enumerate() {
        let colour = colour(index);
        let line = below(top, points.iter().map(|point| (x(point), point.loss)).collect());
        chart.draw_series(line.last().map(|&finish| Circle::new(finish, 4, colour.filled())))?;
        chart.draw_series(LineSeries::new(line, colour.stroke_width(2)))?;
    }
    Ok(())
}

/// The part of a line after it last falls through `top`. Plotters would bend it along the edge.
fn below(top: f64, mut line: Vec<(f64, f64)>) -> Vec<(f64, f64)> {
    if let Some(index) = line.windows(2).rposition(|pair| pair[0].1 > top) {
        let [(x0, y0), (x1, y1)] = [line[index], line[index + 1]];
        line.splice(..=index, [(x0 + (x1 - x0) * (y0 - top) / (y0 - y1), top)]);
    }
    line
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_line_enters_the_plot_where_it_crosses_the_top() {
        let line = vec![(0.0, 9.0), (1.0, 5.0), (3.0, 1.0), (4.0, 0.5)];
        assert_eq!(super::below(3.0, line.clone()), [(2.0, 3.0), (3.0, 1.0), (4.0, 0.5)]);
        assert_eq!(super::below(9.0, line.clone()), line);
    }
}

//! The loss curve, as SVG.

use anyhow::Result;
use plotters::prelude::*;

const TRAINING: RGBColor = RGBColor(31, 119, 180);
const VALIDATION: RGBColor = RGBColor(217, 95, 2);

/// Draws the training loss of each step, and the validation loss at the end.
pub fn loss_curve(title: &str, losses: &[f32], val_loss: f32) -> Result<String> {
    let points = || (1..).zip(losses.iter().copied()).filter(|(_, loss)| loss.is_finite());
    let top = points().fold(val_loss, |top, (_, loss)| top.max(loss));
    let bottom = points().fold(val_loss, |bottom, (_, loss)| bottom.min(loss));
    let steps = losses.len();

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (800, 480)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(title, ("sans-serif", 24))
        .margin(20)
        .x_label_area_size(45)
        .y_label_area_size(55)
        .build_cartesian_2d(0..steps, (bottom - 0.2).max(0.0)..top + 0.2)?;
    chart
        .configure_mesh()
        .x_desc("step")
        .y_desc("loss (nats per byte)")
        .label_style(("sans-serif", 16))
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
        .label_font(("sans-serif", 16))
        .background_style(WHITE)
        .draw()?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}

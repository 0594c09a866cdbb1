"""Convert detections to GeoJSON features, in longitude and latitude as RFC 7946 requires."""

import logging
from collections.abc import Sequence

import numpy as np

from fpn_trt.data import rle
from fpn_trt.data.coco import Row, make_rows
from fpn_trt.data.geo.raster import Raster
from fpn_trt.data.host_detections import HostDetections
from fpn_trt.errors import InputError
from fpn_trt.utils.text import format_count

log = logging.getLogger(__name__)
COLLECTION_PREFIX, COLLECTION_SUFFIX = b'{"type":"FeatureCollection","features":[', b"]}"
DECIMALS = 9  # A tenth of a millimeter.
Polygons = list[list[np.ndarray]]  # For each polygon its exterior, then its holes, as closed (point_count, 2) rings.
# Where a raster is tested for a position on the earth, as fractions of its size. The center is first.
_PROBES = np.array(sorted(np.ndindex(9, 9), key=lambda point: abs(point[0] - 4) + abs(point[1] - 4))) / 8


class Georeferencer:
    """The mapping from a raster's pixels to the earth. It counts the detections that have no position there."""

    def __init__(self, raster: Raster, class_names: Sequence[str] | None) -> None:
        if not raster.crs or raster.transform.is_identity:
            missing = "position" if raster.transform.is_identity else "coordinate system"
            raise InputError(
                f"{raster.name} has no {missing} on a map, so GeoJSON cannot place its detections; give it one with "
                "gdal_translate -a_srs and -a_ullr, or gdalwarp if it has control points, or name the output .json."
            )
        self._raster, self._class_names, self._center_longitude, self.dropped_count = raster, class_names, 0.0, 0
        longitudes = self._to_lon_lat(_PROBES * raster.size[::-1])[:, 0]
        if np.isnan(longitudes).all():
            raise InputError(
                f"{raster.name} cannot be placed: its coordinate system, {raster.crs.to_string():.80}, gives its "
                "pixels no longitude and latitude; correct it, or name the output .json."
            )
        self._center_longitude = longitudes[~np.isnan(longitudes)][0]

    def make_features(self, detections: HostDetections, file_name: str) -> list[Row]:
        """Return a feature for each mask's outline, or else each box. Drop those with a point that is off the earth."""
        if not len(detections):
            return []
        boxes = detections.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3], [0, 1]]]
        outlines = [[]] * len(boxes) if detections.masks is None else map(_trace_outline, detections.masks)
        shapes = self._project_shapes([outline or [[box]] for outline, box in zip(outlines, boxes, strict=True)])
        rows = make_rows(HostDetections(detections.boxes, detections.scores, detections.labels), self._raster.size)
        is_placed = np.array([shape is not None for shape in shapes])
        if detections.keypoints is not None:
            keypoints = self._to_lon_lat(detections.keypoints[..., :2].reshape(-1, 2)).reshape(len(rows), -1, 2)
            is_placed &= np.isfinite(keypoints).all(axis=(1, 2))
            for row, points in zip(rows, keypoints.tolist(), strict=True):
                row["keypoints"] = points
        self.dropped_count += int((~is_placed).sum())
        return [self._make_feature(shapes[index], rows[index], file_name) for index in np.flatnonzero(is_placed)]

    def report_dropped(self) -> None:
        """Log one warning if `make_features` dropped any detection. Call this after the raster's last tile."""
        if self.dropped_count:
            log.warning(
                "%s: dropped %s with no longitude and latitude, beyond the edge of the earth.",
                self._raster.name,
                format_count(self.dropped_count, "detection"),
            )

    def _make_feature(self, polygons: list, row: Row, file_name: str) -> Row:
        geometry_type, coordinates = ("MultiPolygon", polygons) if len(polygons) > 1 else ("Polygon", polygons[0])
        category = {"category": self._class_names[row["category_id"]]} if self._class_names else {}
        return {
            "type": "Feature",
            "properties": {"file_name": file_name} | category | row,
            "geometry": {"type": geometry_type, "coordinates": coordinates},
        }

    def _project_shapes(self, shapes: list[Polygons]) -> list:
        """Return each shape's coordinates, with exteriors counterclockwise and holes clockwise, or None."""
        rings = [ring for shape in shapes for polygon in shape for ring in polygon]
        lengths = np.array([len(ring) for ring in rings])
        starts = lengths.cumsum() - lengths
        points = self._to_lon_lat(np.concatenate(rings))
        # Each ring starts and ends at the origin, so no term of the shoelace formula spans two rings.
        x, y = np.nan_to_num(points - points[starts].repeat(lengths, axis=0)).T
        areas = np.add.reduceat(x * np.roll(y, -1) - np.roll(x, -1) * y, starts)
        is_finite = np.logical_and.reduceat(np.isfinite(points[:, 0]), starts)
        coordinates = points.tolist()
        projected = zip(starts.tolist(), lengths.tolist(), areas.tolist(), is_finite.tolist(), strict=True)

        def get_next_ring(*, is_hole: bool) -> list | None:
            start, length, area, is_on_earth = next(projected)
            return coordinates[start : start + length][:: -1 if (area > 0) == is_hole else 1] if is_on_earth else None

        results = [
            [[get_next_ring(is_hole=index > 0) for index in range(len(polygon))] for polygon in shape]
            for shape in shapes
        ]
        return [shape if all(map(all, shape)) else None for shape in results]

    def _to_lon_lat(self, points: np.ndarray) -> np.ndarray:
        """Map (point_count, 2) pixel coordinates to longitude and latitude, or to NaN where they are off the earth.

        Longitudes stay near the raster's center, so that a shape on the antimeridian does not circle the earth.
        """
        from rasterio.warp import transform

        matrix = np.reshape(self._raster.transform[:6], (2, 3))
        x, y = matrix[:, :2] @ points.T + matrix[:, 2:]
        try:
            result = np.column_stack(transform(self._raster.crs, "EPSG:4326", x.tolist(), y.tolist()))
        except Exception:  # One point fails the whole call, and GDAL's exception classes are private.
            if len(points) == 1:
                return np.full((1, 2), np.nan)
            return np.concatenate([self._to_lon_lat(half) for half in np.array_split(points, 2)])
        result[~(np.isfinite(result[:, 0]) & (np.abs(result[:, 1]) <= 90))] = np.nan
        result[:, 0] -= 360 * np.round((result[:, 0] - self._center_longitude) / 360)
        return result.round(DECIMALS)


def _trace_outline(runs: rle.Runs) -> Polygons:
    from rasterio import Affine
    from rasterio.features import shapes

    if not len(runs):
        return []
    bitmap, top, left = rle.to_bitmap(runs)
    # rasterio warns of an identity transform, so this one is offset by a pixel, which is subtracted afterwards.
    polygons = shapes(bitmap, bitmap.view(bool), transform=Affine.translation(left + 1, top + 1))
    return [[np.array(ring) - 1 for ring in polygon["coordinates"]] for polygon, _ in polygons]

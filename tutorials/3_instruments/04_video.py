"""
A dim video
===========

Most of a scene changes little from one frame to the next. With ``frames=True``, neighbouring frames
are combined wherever that holds, and moving objects and brief events keep their own frame's image.
"""

# %%
# Simulate a video
# ----------------
# A dark square crosses a photograph, and a lamp flashes in frame 8 only.
import spyrit_deepem as em
from spyrit_deepem.plotting import show_images

alpha = 4
video = em.samples.photograph("camera", 64).repeat(16, 1, 1)
for index, frame in enumerate(video):
    frame[48:58, 20 + 2 * index : 30 + 2 * index] = 0.1
video[8, 30:36, 8:14] = 1
scan = em.simulate(video, em.HadamardPatterns(64, 1024), alpha, frames=True)

# %%
# Compare joint and separate reconstruction
# -----------------------------------------
# The static parts have less noise, and the square is not smeared. The flash keeps its brightness,
# and leaves only a faint outline in the next frame.
joint = em.reconstruct(scan).image / alpha
separate = em.reconstruct(scan, joint=False).image / alpha
for index in (8, 9):
    show_images({"Separate": separate[index], "Joint": joint[index]}, video[index])

# %%
# Use your own data
# -----------------
# ``spyrit-deepem reconstruct video.csv --size 64 --order variance -M 1024 --frames -o video.tif``
# reconstructs a recording. With ``--watch``, it shows the newest frame while the file grows.

"""The published results of the two papers, which docs/citing.md references."""

from spyrit_deepem.benchmarks.scoring import PublishedScores

#: The light levels of the Taylor paper's Table 1 (STL-10, 64×64, M=1024).
TAYLOR_ALPHAS = (5, 10)
#: Its PSNR at each of these levels: the data steps alone, then the EM-Nets by their training α.
TAYLOR_PSNR: PublishedScores = {
    "diagonal": (20.73, 21.97),
    "exact": (21.73, 22.94),
    "taylor": (21.61, 22.82),
    "em-net-diagonal-5": (22.18, None),
    "em-net-diagonal-10": (None, 23.58),
    "em-net-diagonal-50": (21.62, 23.16),
    "em-net-taylor-5": (22.37, None),
    "em-net-taylor-10": (None, 23.71),
    "em-net-taylor-50": (22.00, 23.40),
}

#: The light levels of the Deep EM paper's Table 1 (STL-10, 64×64, M=512).
DEEP_EM_ALPHAS = (2, 5, 10, 50, 2500)
#: Its range-based PSNR at each of these levels.
DEEP_EM_PSNR = {
    "pseudo-inverse": (12.97, 15.32, 16.51, 17.8, 18.17),
    "unet": (17.17, 19.41, 20.61, 21.8, 22.11),
    "modl": (17.14, 19.49, 20.7, 21.42, 21.55),
    "deep-em": (17.82, 19.85, 20.88, 21.89, 22.15),
}
#: Its single-window SSIM at each of these levels.
DEEP_EM_SSIM = {
    "pseudo-inverse": (0.61, 0.73, 0.78, 0.82, 0.84),
    "unet": (0.72, 0.81, 0.85, 0.9, 0.91),
    "modl": (0.73, 0.81, 0.84, 0.85, 0.86),
    "deep-em": (0.78, 0.85, 0.88, 0.9, 0.91),
}
#: Its Figure 2: the PSNR of the green and the red channel of one yeast image.
YEAST_PSNR = {"unet": (17.04, 22.99), "modl": (19.33, 22.03), "deep-em": (17.92, 23.14)}
